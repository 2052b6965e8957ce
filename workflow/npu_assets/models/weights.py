"""Reading a decoder's weights a piece at a time, as `transformers` would load them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from npu_assets.base.errors import BuildError
from npu_assets.config.model_files import ADAPTER_CONFIG, INDEX, require_weights
from npu_assets.models.adapter import Adapter
from npu_assets.models.architecture import Decoder, read_decoder
from npu_assets.models.tensors import (
    ALL,
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    Floats,
    Stored,
    canonicalize_name,
    list_stored_tensors,
)

_CHUNK_VALUES = 1 << 22
_ROWS_TOGETHER = 64


@dataclass
class Layer:
    """A layer holds float32 matrices, [outputs, inputs], and norms keyed as in `Family.norms`."""

    matrices: dict[str, Floats]
    biases: dict[str, Floats]
    norm_weights: dict[str, Floats]


def tensor_shapes(decoder: Decoder) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the name and shape of every tensor that a checkpoint of `decoder` must hold."""
    yield EMBEDDING, (decoder.vocab_size, decoder.hidden_size)
    for index in range(decoder.layers):
        prefix = f"model.layers.{index}"
        for module, names in decoder.family.modules.items():
            rows = sum(decoder.shapes[name][0] for name in names)
            yield f"{prefix}.{module}.weight", (rows, decoder.shapes[names[0]][1])
            if names[0] in decoder.biased:
                yield f"{prefix}.{module}.bias", (rows,)
        for name, module in decoder.family.norms.items():
            size = decoder.head_size if name in ("q", "k") else decoder.hidden_size
            yield f"{prefix}.{module}.weight", (size,)
    yield FINAL_NORM, (decoder.hidden_size,)
    if not decoder.tied_embeddings:
        yield HEAD, (decoder.vocab_size, decoder.hidden_size)


def _find_stored(checkpoint: Path) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
    for path in (path for path in require_weights(checkpoint) if path.name != INDEX):
        for stored in list_stored_tensors(path):
            name = canonicalize_name(stored.name)
            if not name:
                continue
            if found.get(name, stored) != stored:
                raise BuildError(f"{stored} repeats {found[name]}. Save the checkpoint again.")
            found[name] = stored
    return found


class Weights:
    """This reads a checkpoint that it has checked against config.json, with any adapter merged."""

    def __init__(self, checkpoint: Path) -> None:
        self.decoder = decoder = read_decoder(checkpoint)
        self._stored = found = _find_stored(checkpoint)
        self._adapter = Adapter(checkpoint) if (checkpoint / ADAPTER_CONFIG).exists() else None
        # Where both are stored, each is taken as it is, whatever the config says.
        if decoder.tied_embeddings and (either := found.get(EMBEDDING) or found.get(HEAD)):
            found |= {name: found.get(name, either) for name in (EMBEDDING, HEAD)}
            if self._adapter:
                self._adapter.tie()
        found |= self._adapter.saved if self._adapter else {}
        shapes = dict(tensor_shapes(decoder))
        shapes[HEAD] = shapes[EMBEDDING]
        fix = "Check that config.json and the weights belong to one model."
        for name, wanted in shapes.items():
            if name not in found:
                tie = "If it is the embedding, set tie_word_embeddings to true in config.json."
                raise BuildError(
                    f"{checkpoint} lacks the tensor {name}. {tie if name == HEAD else fix}"
                )
            found[name].require_float()
            if (shape := found[name].shape) != wanted:
                raise BuildError(
                    f"{found[name]} has shape {list(shape)}, not {list(wanted)}. {fix}"
                )
        if unused := found.keys() - shapes.keys():
            name = min(unused)
            raise BuildError(
                f"{found[name].file} holds {name}, which this model would not use. {fix}"
            )
        if self._adapter:
            self._adapter.check(shapes)

    def read(self, name: str, rows: slice = ALL) -> Floats:
        """Return rows of a tensor in float32, with the adapter merged in."""
        base = self._stored[name].read
        return self._adapter.read_merged(name, base, rows) if self._adapter else base(rows)

    def read_norm_weight(self, name: str) -> Floats:
        """Return the factors by which a norm multiplies its channels."""
        return self.read(name) + np.float32(self.decoder.family.norm_weight_offset)

    def vocabulary_chunks(self) -> list[slice]:
        """Return ranges of rows in which to read the embedding or the head."""
        size, step = self.decoder.vocab_size, max(1, _CHUNK_VALUES // self.decoder.hidden_size)
        return [slice(start, min(start + step, size)) for start in range(0, size, step)]

    def embed(self, ids: Sequence[int]) -> Floats:
        """Return the hidden states that enter the first layer."""
        size, rows = self.decoder.vocab_size, dict[int, Floats]()
        start, block = 0, np.empty((0, 0), np.float32)
        for token in sorted(set(map(int, ids))):
            if not 0 <= token < size:
                raise BuildError(
                    f"Token {token} is outside the model's vocabulary of {size}. Use the tokenizer"
                    " that belongs to the checkpoint."
                )
            if token >= start + len(block):
                start = token
                block = self.read(EMBEDDING, slice(start, min(start + _ROWS_TOGETHER, size)))
            rows[token] = block[token - start].copy()
        embedded = np.stack([rows[int(token)] for token in ids])
        return embedded * np.float32(self.decoder.embedding_scale)

    def read_layer(self, index: int) -> Layer:
        """Return one layer, with fused projections taken apart."""
        decoder, prefix = self.decoder, f"model.layers.{index}"
        layer = Layer({}, {}, {})
        for module, names in decoder.family.modules.items():
            edges = np.cumsum([decoder.shapes[name][0] for name in names])[:-1]
            matrices = np.split(self.read(f"{prefix}.{module}.weight"), edges)
            layer.matrices.update(zip(names, matrices, strict=True))
            if names[0] in decoder.biased:
                biases = np.split(self.read(f"{prefix}.{module}.bias"), edges)
                layer.biases.update(zip(names, biases, strict=True))
        for name, module in decoder.family.norms.items():
            layer.norm_weights[name] = self.read_norm_weight(f"{prefix}.{module}.weight")
        return layer
