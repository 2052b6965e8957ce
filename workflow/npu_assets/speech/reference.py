"""Whisper in float32, exactly as the checkpoint defines it."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from npu_assets.models.tensors import Floats
from npu_assets.models.transformer import Attention, Linear, Mlp, Norm
from npu_assets.models.transformer_reference import (
    activate,
    attend,
    normalize,
    project,
    run_attention,
    run_mlp,
    unfold,
)
from npu_assets.speech.generation import Generation, read_generation
from npu_assets.speech.whisper import WhisperWeights
from npu_runner.log_mel import compute_log_mel


class FloatDecoder:
    """This holds the decoder's weights in memory."""

    def __init__(self, weights: WhisperWeights, generation: Generation) -> None:
        self.generation = generation
        self.embedding, self.positions = weights.read_embedding(), weights.read_positions("decoder")
        self.layers: Sequence[tuple[Attention, Attention, Mlp]] = [
            weights.read_decoder_layer(index) for index in range(weights.shape.decoder_layers)
        ]
        self.norm: Norm = weights.read_final_norm("decoder")
        self.head: Linear = weights.read_head()


class FloatSession:
    """This session decodes one window from the encoder's output, a token at a time."""

    def __init__(self, decoder: FloatDecoder, encoded: Floats) -> None:
        self._decoder = decoder
        self._cross = [
            (project(encoded, cross.key), project(encoded, cross.value))
            for _, cross, _ in decoder.layers
        ]
        self._keys = np.empty((len(decoder.layers), *decoder.positions.shape), np.float32)
        self._values = np.empty_like(self._keys)
        self._position = 0
        self.append(decoder.generation.prompting.start)

    def append(self, token: int) -> None:
        """Feed one token."""
        decoder, at = self._decoder, self._position
        hidden = (decoder.embedding[token] + decoder.positions[at])[None]
        for index, (own, cross, mlp) in enumerate(decoder.layers):
            x = normalize(hidden, own.norm)
            keys, values = self._keys[index, : at + 1], self._values[index, : at + 1]
            keys[at:], values[at:] = project(x, own.key), project(x, own.value)
            hidden = hidden + attend(own, project(x, own.query), keys, values)
            queries = project(normalize(hidden, cross.norm), cross.query)
            hidden = run_mlp(mlp, hidden + attend(cross, queries, *self._cross[index]))
        self._hidden, self._position = hidden, at + 1

    def logits(self) -> Floats:
        """Return the logits of the next token, with the suppressed tokens far below the rest."""
        decoder, generation = self._decoder, self._decoder.generation
        [logits] = project(normalize(self._hidden, decoder.norm), decoder.head)
        is_first = self._position - 1 == generation.first_position
        return np.asarray(logits + (generation.first_bias if is_first else generation.bias))


class FloatWhisper:
    """This is the judge of every build. It reads the encoder a layer at a time."""

    def __init__(self, checkpoint: Path) -> None:
        self._weights, self._generation = WhisperWeights(checkpoint), read_generation(checkpoint)
        self.prompting = self._generation.prompting

    @cached_property
    def _decoder(self) -> FloatDecoder:
        return FloatDecoder(self._weights, self._generation)

    def encode(self, samples: Floats) -> Floats:
        """Return the encoder's output for up to 30 seconds of sound."""
        weights, shape = self._weights, self._weights.shape
        hidden = compute_log_mel(samples, shape.mels).T
        for stride, convolution in enumerate(weights.read_convolutions(), 1):
            hidden = activate(project(unfold(hidden, stride), convolution), "gelu")
        hidden = hidden + weights.read_positions("encoder")
        for index in range(shape.encoder_layers):
            attention, mlp = weights.read_encoder_layer(index)
            hidden = run_mlp(mlp, run_attention(attention, hidden))
        return normalize(hidden, weights.read_final_norm("encoder"))

    def start_from(self, encoded: Floats) -> FloatSession:
        """Start decoding from the encoder's output."""
        return FloatSession(self._decoder, encoded)

    def start(self, samples: Floats) -> FloatSession:
        """Encode up to 30 seconds of sound, and feed the prompt's first token."""
        return self.start_from(self.encode(samples))
