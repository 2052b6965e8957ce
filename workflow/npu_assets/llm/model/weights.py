"""Reading a decoder's weights, a piece at a time, from memory-mapped safetensors files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from npu_assets.base.errors import BuildError
from npu_assets.config.model_files import INDEX, require_weights
from npu_assets.llm.model.architecture import Decoder, read_decoder

Floats = NDArray[np.float32]

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
_HEAD = "lm_head.weight"

_FLOAT_TYPES = ("BF16", "F16", "F32")
_CHUNK_VALUES = 1 << 22
_NORMS = {"attention": "input_layernorm", "mlp": "post_attention_layernorm"}
_HEAD_NORMS = {"q": "self_attn.q_norm", "k": "self_attn.k_norm"}


@dataclass
class Layer:
    """Matrices are [outputs, inputs]. Norm gains are keyed `attention`, `mlp`, `q` and `k`."""

    matrices: dict[str, Floats]
    biases: dict[str, Floats]
    gains: dict[str, Floats]


def tensor_shapes(decoder: Decoder) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Every tensor that a checkpoint of `decoder` must hold."""
    yield EMBEDDING, (decoder.vocab_size, decoder.hidden_size)
    for index in range(decoder.layers):
        prefix = f"model.layers.{index}"
        for module, names in decoder.family.modules.items():
            rows = sum(decoder.shapes[name][0] for name in names)
            yield f"{prefix}.{module}.weight", (rows, decoder.shapes[names[0]][1])
            if names[0] in decoder.biased:
                yield f"{prefix}.{module}.bias", (rows,)
        for module in _NORMS.values():
            yield f"{prefix}.{module}.weight", (decoder.hidden_size,)
        for module in _HEAD_NORMS.values() if decoder.family.head_norms else ():
            yield f"{prefix}.{module}.weight", (decoder.head_size,)
    yield FINAL_NORM, (decoder.hidden_size,)
    if not decoder.tied_embeddings:
        yield _HEAD, (decoder.vocab_size, decoder.hidden_size)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Each read maps the file afresh, so that pages already used leave the process."""
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except SafetensorError as error:
        raise BuildError(
            f"The weight file {path} is truncated or corrupt ({error}). Download it again."
        ) from error


class Weights:
    """A checkpoint whose files have been checked against its config.json."""

    def __init__(self, checkpoint: Path) -> None:
        self.decoder = read_decoder(checkpoint)
        self.head = EMBEDDING if self.decoder.tied_embeddings else _HEAD
        self._files: dict[str, Path] = {}
        found = {}
        for path in (path for path in require_weights(checkpoint) if path.name != INDEX):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a mapping)
                    tensor = file.get_slice(name)
                    found[name] = tuple(tensor.get_shape()), tensor.get_dtype()
                    self._files[name] = path
        fix = "Check that config.json and the weights belong to one model."
        for name, wanted in tensor_shapes(self.decoder):
            if name not in found:
                raise BuildError(f"{checkpoint} lacks the tensor {name}. {fix}")
            shape, dtype = found.pop(name)
            where = f"{name} in {self._files[name]}"
            if shape != wanted:
                raise BuildError(f"{where} has shape {list(shape)}, not {list(wanted)}. {fix}")
            if dtype not in _FLOAT_TYPES:
                raise BuildError(f"{where} is {dtype}. Use a bf16, fp16 or fp32 checkpoint.")
        for name in found:
            if name.startswith("model.layers.") and not name.endswith("inv_freq"):
                raise BuildError(f"{checkpoint} holds {name}, which is not supported. {fix}")

    def read(self, name: str, rows: slice | None = None) -> Floats:
        with _opened(self._files[name]) as file:
            stored = file.get_tensor(name) if rows is None else file.get_slice(name)[rows]
        values: Floats = stored.astype(np.float32)
        if not np.isfinite(values).all():
            raise BuildError(f"{name} in {self._files[name]} holds NaN or infinite values.")
        return values

    def vocabulary_chunks(self) -> list[slice]:
        """Row ranges in which to read the embedding or the head."""
        size, step = self.decoder.vocab_size, max(1, _CHUNK_VALUES // self.decoder.hidden_size)
        return [slice(start, min(start + step, size)) for start in range(0, size, step)]

    def embed(self, ids: Sequence[int]) -> Floats:
        for token in ids:
            if not 0 <= token < self.decoder.vocab_size:
                raise BuildError(
                    f"Token {token} is outside the model's vocabulary of "
                    f"{self.decoder.vocab_size}. Use the tokenizer that belongs to the checkpoint."
                )
        with _opened(self._files[EMBEDDING]) as file:
            table = file.get_slice(EMBEDDING)
            return np.concatenate([table[int(i) : int(i) + 1] for i in ids]).astype(np.float32)

    def layer(self, index: int) -> Layer:
        decoder, prefix = self.decoder, f"model.layers.{index}"
        layer = Layer({}, {}, {})
        for module, names in decoder.family.modules.items():
            edges = np.cumsum([decoder.shapes[name][0] for name in names])[:-1]
            matrices = np.split(self.read(f"{prefix}.{module}.weight"), edges)
            layer.matrices.update(zip(names, matrices, strict=True))
            if names[0] in decoder.biased:
                biases = np.split(self.read(f"{prefix}.{module}.bias"), edges)
                layer.biases.update(zip(names, biases, strict=True))
        for name, module in (_NORMS | (_HEAD_NORMS if decoder.family.head_norms else {})).items():
            layer.gains[name] = self.read(f"{prefix}.{module}.weight")
        return layer
