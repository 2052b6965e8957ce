"""FFmpeg decodes a sound file of any usual kind to mono samples at 16 kHz."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np
from numpy.typing import NDArray

from npu_assets.base.errors import BuildError

Samples = NDArray[np.float32]

SAMPLE_RATE = 16_000
MAX_SECONDS = 2 * 3600

# Playlists are left out, and so are all protocols: a file must not lead to another, or to a URL.
_OPEN_OPTIONS = {
    "format_whitelist": "aac,aiff,amr,asf,au,caf,flac,matroska,mov,mp3,ogg,w64,wav",
    "protocol_whitelist": "none",
}
_SAVE_AGAIN = "Save it as WAV, FLAC, MP3, M4A, Ogg or WebM."
_PREVIEW_BITS_A_SECOND = 32_000


def _make_length_error(name: str) -> BuildError:
    return BuildError(f"{name} is over the limit of {MAX_SECONDS // 3600} hours. Cut it in pieces.")


def _decode_frames(file: BinaryIO, name: str) -> Iterator[av.AudioFrame]:
    with av.open(file, "r", options=_OPEN_OPTIONS, metadata_errors="ignore") as container:
        if not container.streams.audio:
            raise BuildError(f"{name} has no sound track. {_SAVE_AGAIN}")
        resampler = av.AudioResampler(format="flt", rate=SAMPLE_RATE)
        for frame in container.decode(audio=0):
            yield from resampler.resample(frame)
        yield from resampler.resample(None)


def decode_sound(file: BinaryIO, name: str) -> Samples:
    """Return the mean of the first track's channels. `name` stands for the file in messages."""
    pieces, count = [], 0
    try:
        for frame in _decode_frames(file, name):
            pieces.append(frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1))
            count += frame.samples
            if count > MAX_SECONDS * SAMPLE_RATE:
                raise _make_length_error(name)
    except (av.FFmpegError, ValueError, OSError) as error:
        raise BuildError(f"{name} is empty, damaged or no sound file. {_SAVE_AGAIN}") from error
    if not count:
        raise BuildError(f"{name} holds no sound. Record it again.")
    samples: Samples = np.concatenate(pieces, dtype=np.float32)
    if not np.isfinite(samples).all():
        raise BuildError(f"{name} holds NaN or infinite samples. {_SAVE_AGAIN}")
    return samples


def read_sound(path: Path) -> Samples:
    """Read a sound file, or the sound track of a video."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise BuildError(f"Cannot read {path}: {error.strerror}. Name a sound file.") from error
    with file:
        return decode_sound(file, str(path))


def encode_mp3(samples: Samples) -> bytes:
    """Return a small MP3 file of the samples, which any browser plays."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp3") as container:
        stream = container.add_stream("mp3", rate=SAMPLE_RATE, layout="mono")
        stream.bit_rate = _PREVIEW_BITS_A_SECOND
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate = SAMPLE_RATE
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()
