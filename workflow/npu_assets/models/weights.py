"""Reading a decoder's weights a piece at a time, as `transformers` would load them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from npu_assets.base.errors import BuildError
from npu_assets.config.model_files import is_index, require_weights
from npu_assets.models.adapter import Adapter, Reader, read_adapters
from npu_assets.models.architecture import Decoder, LayerSpec, read_decoder
from npu_assets.models.tensors import (
    ALL,
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    TOWER,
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
    parameters: dict[str, Floats] = field(default_factory=dict)
    """These weights of the mixer belong to no projection, as a convolution's kernel does."""


def _list_modules(decoder: Decoder, spec: LayerSpec) -> dict[str, tuple[str, ...]]:
    modules = decoder.family.modules.items()
    return {module: names for module, names in modules if names[0] in spec.shapes}


def _list_norms(decoder: Decoder, spec: LayerSpec) -> dict[str, str]:
    places = {"attention", "mlp", *spec.shapes}
    return {name: module for name, module in decoder.family.norms.items() if name in places}


def tensor_shapes(decoder: Decoder) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the name and shape of every tensor that a checkpoint of `decoder` must hold."""
    yield EMBEDDING, (decoder.vocab_size, decoder.hidden_size)
    for index, spec in enumerate(decoder.specs):
        prefix = f"model.layers.{index}"
        for module, names in _list_modules(decoder, spec).items():
            rows = sum(spec.shapes[name][0] for name in names)
            yield f"{prefix}.{module}.weight", (rows, spec.shapes[names[0]][1])
            if names[0] in decoder.biased:
                yield f"{prefix}.{module}.bias", (rows,)
        for name, shape in spec.mixer.list_parameters().items():
            yield f"{prefix}.{decoder.family.parameters[name]}", shape
        for name, module in _list_norms(decoder, spec).items():
            size = decoder.head_size if name in ("q", "k") else decoder.hidden_size
            yield f"{prefix}.{module}.weight", (size,)
    yield decoder.family.final_norm, (decoder.hidden_size,)
    if not decoder.tied_embeddings:
        yield HEAD, (decoder.vocab_size, decoder.hidden_size)


def find_stored(checkpoint: Path) -> dict[str, Stored]:
    """List a checkpoint's tensors by their canonical names, without reading their values."""
    found: dict[str, Stored] = {}
    for path in (path for path in require_weights(checkpoint) if not is_index(path)):
        for stored in list_stored_tensors(path):
            name = canonicalize_name(stored.name)
            if not name:
                continue
            if found.get(name, stored) != stored:
                raise BuildError(f"{stored} repeats {found[name]}. Save the checkpoint again.")
            found[name] = stored
    return found


def _merge(name: str, stored: Stored, adapters: Sequence[Adapter]) -> Reader:
    """An adapter that saved the whole tensor sets aside what those before it did to that."""
    reader: Reader = stored.read
    for adapter in adapters:
        before = adapter.saved[name].read if name in adapter.saved else reader
        reader = partial(adapter.read_merged, name, before)
    return reader


class Weights:
    """This reads a checkpoint that it has checked against config.json, with any adapter merged."""

    def __init__(self, checkpoint: Path) -> None:
        self.decoder = decoder = read_decoder(checkpoint)
        found = find_stored(checkpoint)
        adapters = read_adapters(checkpoint)
        # Where both are stored, each is taken as it is, whatever the config says.
        if decoder.tied_embeddings and (either := found.get(EMBEDDING) or found.get(HEAD)):
            found |= {name: found.get(name, either) for name in (EMBEDDING, HEAD)}
            for adapter in adapters:
                adapter.tie()
        for adapter in adapters:
            found |= adapter.saved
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
        shapes |= {name: stored.shape for name, stored in found.items() if name.startswith(TOWER)}
        if unused := found.keys() - shapes.keys():
            name = min(unused)
            raise BuildError(
                f"{found[name].file} holds {name}, which this model would not use. {fix}"
            )
        for adapter in adapters:
            adapter.check(shapes)
            if not decoder.takes_embeddings:
                adapter.require_decoder_weights()
        self._readers = {name: _merge(name, stored, adapters) for name, stored in found.items()}
        self._readers[FINAL_NORM] = self._readers[decoder.family.final_norm]

    def read(self, name: str, rows: slice = ALL) -> Floats:
        """Return rows of a tensor in float32, with any adapters merged in."""
        return self._readers[name](rows)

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

    def _read_projections(self, tensor: str, sizes: Sequence[int], runs: int) -> list[Floats]:
        """Take apart a fused tensor, whose rows are `runs` runs of all its projections."""
        fused = self.read(tensor)
        by_run = fused.reshape(runs, -1, *fused.shape[1:])
        pieces = np.split(by_run, np.cumsum(sizes)[:-1] // runs, axis=1)
        return [piece.reshape(-1, *fused.shape[1:]) for piece in pieces]

    def read_layer(self, index: int) -> Layer:
        """Return one layer, with fused projections taken apart."""
        decoder, spec, prefix = self.decoder, self.decoder.specs[index], f"model.layers.{index}"
        layer = Layer({}, {}, {})
        for module, names in _list_modules(decoder, spec).items():
            sizes = [spec.shapes[name][0] for name in names]
            runs = decoder.heads if module in decoder.family.interleaved else 1
            matrices = self._read_projections(f"{prefix}.{module}.weight", sizes, runs)
            layer.matrices.update(zip(names, matrices, strict=True))
            if names[0] in decoder.biased:
                biases = self._read_projections(f"{prefix}.{module}.bias", sizes, runs)
                layer.biases.update(zip(names, biases, strict=True))
        for name in spec.mixer.list_parameters():
            layer.parameters[name] = self.read(f"{prefix}.{decoder.family.parameters[name]}")
        for name, module in _list_norms(decoder, spec).items():
            layer.norm_weights[name] = self.read_norm_weight(f"{prefix}.{module}.weight")
        return layer
