"""This driver runs a Whisper's twin or bundle in ONNX Runtime GenAI."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as og
from numpy.typing import NDArray

from npu_runner.log_mel import compute_log_mel
from npu_runner.transcription import Floats, Prompting


class WhisperSession:
    """This session decodes one window. The graph takes one token for each call."""

    def __init__(self, generator: og.Generator, inputs: Mapping[str, NDArray[Any]]) -> None:
        self._generator = generator
        self._inputs = inputs  # GenAI reads these arrays, and does not keep them alive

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
        self._mels = len(np.load(folder / "mel_filters.npy"))
        config = og.Config(str(folder))
        for name, value in (provider_options or {}).items():
            config.set_provider_option("QNN", name, value)
        self._model = og.Model(config)
        self._processor = self._model.create_multimodal_processor()

    def start(self, samples: Floats) -> WhisperSession:
        """Encode up to 30 seconds of sound at 16 kHz, and feed the prompt's first token.

        The spectrogram is not GenAI's, which does not mirror the sound before its start as Whisper
        does. If speech begins at once, that would cost tiny a KL of 0.001.
        """
        arrays = {
            "audio_features": np.ascontiguousarray(compute_log_mel(samples, self._mels)[None]),
            "input_ids": np.array([[self.prompting.start]], np.int32),
        }
        inputs = og.NamedTensors()
        for name, values in arrays.items():
            inputs[name] = og.Tensor(values)
        generator = og.Generator(self._model, og.GeneratorParams(self._model))
        generator.set_inputs(inputs)
        return WhisperSession(generator, arrays)

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of a transcript's tokens."""
        if not tokens:
            return ""
        return str(self._processor.decode(np.array(tokens, np.int32))).strip()
