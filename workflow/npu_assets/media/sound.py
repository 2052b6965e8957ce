"""FFmpeg decodes a sound file of any usual kind to mono samples at 16 kHz."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer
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
_COPY_AGAIN = "Get a whole copy, or save what there is with a sound editor."
_JUNK_BYTES, _LEAST_SHARE = 4096, 0.99
_STREAMED_WAV_BYTES = 0x7FFF0000  # a program that writes to a pipe states at least this size
_PREVIEW_BITS_A_SECOND = 32_000


def _require_within_limit(seconds: float, name: str) -> None:
    if seconds > MAX_SECONDS:
        hours = MAX_SECONDS // 3600
        raise BuildError(f"{name} is over the limit of {hours} hours. Cut it in pieces.")


def _require_whole_wav(file: BinaryIO, name: str) -> None:
    """FFmpeg takes a WAV file that ends early for a shorter one."""
    head, size = file.read(8), file.seek(0, io.SEEK_END)
    file.seek(0)
    stated = int.from_bytes(head[4:], "little")
    if head.startswith(b"RIFF") and size + _JUNK_BYTES < stated < _STREAMED_WAV_BYTES:
        raise BuildError(f"{name} is cut short: it has {size} of {stated} bytes. {_COPY_AGAIN}")


def _read_stated_seconds(container: InputContainer) -> float:
    """Return the length that the file gives for its sound, or 0 if FFmpeg only guesses it."""
    kind, stream = container.format.name, container.streams.audio[0]
    if kind == "mp3" and not stream.start_time:  # one header gives the delay and the length
        return 0
    start = (container.start_time or 0) / av.time_base  # a captured stream counts from earlier
    if kind.startswith("matroska") and len(container.streams) == 1:
        return (container.duration or 0) / av.time_base - start
    if kind in ("aac", "amr", "asf") or not (stream.duration and stream.time_base):
        return 0
    return float(stream.duration * stream.time_base) - start


def _decode_frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    """Skip a little junk in an MP3 file, such as padding, or the tags between joined files."""
    resampler, junk = av.AudioResampler(format="flt", rate=SAMPLE_RATE), 0
    for packet in container.demux(container.streams.audio[0]):
        try:
            frames = container.streams.audio[0].decode(packet)
        except av.InvalidDataError:
            junk += packet.size
            if container.format.name != "mp3" or junk > _JUNK_BYTES:
                raise
            continue
        for frame in frames:
            yield from resampler.resample(frame)
    yield from resampler.resample(None)


def _decode_track(container: InputContainer, name: str) -> Samples:
    if not container.streams.audio:
        raise BuildError(f"{name} has no sound track. {_SAVE_AGAIN}")
    stated = _read_stated_seconds(container)
    _require_within_limit(stated, name)
    pieces, count = [], 0
    for frame in _decode_frames(container):
        pieces.append(frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1))
        count += frame.samples
        _require_within_limit(count / SAMPLE_RATE, name)
    if not pieces:
        raise BuildError(f"{name} holds no sound. Record it again.")
    if (seconds := count / SAMPLE_RATE) < stated * _LEAST_SHARE - 1:
        raise BuildError(
            f"{name} is damaged or cut short: it has {seconds:.0f} of {stated:.0f} seconds."
            f" {_COPY_AGAIN}"
        )
    return np.concatenate(pieces, dtype=np.float32)


def decode_sound(file: BinaryIO, name: str) -> Samples:
    """Return the mean of the first track's channels. `name` stands for the file in messages."""
    if file.seekable():
        _require_whole_wav(file, name)
    try:
        with av.open(file, "r", options=_OPEN_OPTIONS, metadata_errors="ignore") as container:
            samples = _decode_track(container, name)
    except (av.FFmpegError, ValueError, OSError) as error:
        raise BuildError(f"{name} is empty, damaged or no sound file. {_SAVE_AGAIN}") from error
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
