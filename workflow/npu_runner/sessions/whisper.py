"""This driver runs a Whisper's twin or bundle in ONNX Runtime GenAI."""

import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path

import numpy as np
import onnxruntime_genai as og

from npu_runner.transcription import SAMPLE_RATE, WINDOW, Floats, Prompting

_FLOAT_WAV = 3
_FEATURES, _HOP = "audio_features", 160
_EDGE_FRAMES = 2  # these reach back before the first sample


def _encode_wav(samples: Floats) -> bytes:
    """GenAI takes sound only as a file. This one keeps the samples' own float32 values."""
    data = samples.astype("<f4").tobytes()
    form = struct.pack("<IHHIIHH", 16, _FLOAT_WAV, 1, SAMPLE_RATE, 4 * SAMPLE_RATE, 4, 32)
    body = b"WAVEfmt " + form + b"data" + struct.pack("<I", len(data)) + data
    return b"RIFF" + struct.pack("<I", len(body)) + body


class WhisperSession:
    """This session decodes one window. The graph takes one token for each call."""

    def __init__(self, generator: og.Generator, features: Floats) -> None:
        self._generator = generator
        self.features = features
        """This is the log-mel spectrogram. GenAI reads the array, and does not keep it alive."""

    def append(self, token: int) -> None:
        """Feed one token."""
        self._generator.append_tokens(np.array([token], np.int32))

    def logits(self) -> Floats:
        """Return the logits of the next token."""
        return np.array(self._generator.get_logits(), np.float32).reshape(-1)


class Whisper:
    """This is a twin or a bundle that is loaded in GenAI, with any other `provider_options`."""

    def __init__(self, folder: Path, provider_options: Mapping[str, str] | None = None) -> None:
        task = json.loads((folder / "task.json").read_bytes())
        self.prompting = Prompting(**{field.name: task[field.name] for field in fields(Prompting)})
        config = og.Config(str(folder))
        for name, value in (provider_options or {}).items():
            config.set_provider_option("QNN", name, value)
        self._model = og.Model(config)
        self._processor = self._model.create_multimodal_processor()

    def _process(self, samples: Floats) -> og.NamedTensors:
        audios = og.Audios.open_bytes(_encode_wav(samples[:WINDOW]))
        return self._processor(["<|startoftranscript|>"], audios=audios)

    def start(self, samples: Floats) -> WhisperSession:
        """Encode up to 30 seconds of sound at 16 kHz, and feed the prompt's first token.

        Whisper mirrors the sound before its start, and GenAI does not. If speech begins at once,
        that costs tiny a KL of 0.001, so the first frames are taken from a mirrored copy.
        """
        padded = np.pad(samples, (0, WINDOW - len(samples)))  # the sound, and not its spectrogram
        inputs = self._process(padded)
        mirrored = self._process(np.pad(padded, (_EDGE_FRAMES * _HOP, 0), "reflect"))
        features, shifted = (each[_FEATURES].as_numpy() for each in (inputs, mirrored))
        features[..., :_EDGE_FRAMES] = shifted[..., _EDGE_FRAMES : 2 * _EDGE_FRAMES]
        inputs[_FEATURES] = og.Tensor(features)
        generator = og.Generator(self._model, og.GeneratorParams(self._model))
        generator.set_inputs(inputs)
        return WhisperSession(generator, features)

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of a transcript's tokens."""
        if not tokens:
            return ""
        return str(self._processor.decode(np.array(tokens, np.int32))).strip()
