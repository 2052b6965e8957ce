"""These operations write a plain transformer as a chain of NPU graphs, at fp16.

`quantizing_ops.py` overrides those that differ at w8a16. It calibrates as it goes, so each value
carries its float samples beside its tensor. At fp16 there are none.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from npu_assets.base.errors import BuildError
from npu_assets.graphs.qdq import FLOAT16, Encoding, Graph, InitializerStore, Tensor
from npu_assets.models import transformer_reference as reference
from npu_assets.models.tensors import Floats
from npu_assets.models.transformer import Activation, Linear, Norm
from npu_assets.quantize.arithmetic import Workers

_LARGEST_FP16 = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class Value:
    """A value is a tensor of the graph, [1, rows, channels], with its calibration samples."""

    tensor: Tensor
    rows: int
    channels: int
    samples: Sequence[Floats] = ()
    """A sample of a one-token graph has a row for each token of its sequence."""

    @property
    def shape(self) -> list[int]:
        """The tensor's shape."""
        return [1, self.rows, self.channels]


@dataclass(frozen=True)
class Balance:
    """Keys or values are stored as (real - centre) / spread, channel by channel."""

    centre: Floats
    spread: Floats


@dataclass(frozen=True)
class ScoreEncodings:
    """These encodings are those of the tensors within one attention."""

    scores: Encoding
    mask: Encoding
    masked: Encoding
    attended: Encoding
    mask_floor: float
    """Adding this to a score hides its key."""


class Fp16Ops:
    """This back end keeps the checkpoint's own weights and norms, in fp16."""

    graph: Graph
    mask_encoding = FLOAT16
    probability_encoding = FLOAT16

    def __init__(self, folder: Path, width: int, workers: Workers) -> None:
        """Write into `folder`, for a residual stream of `width` channels."""
        self._folder, self._width, self.workers = folder, width, workers
        self._names: Iterator[str] = iter(())

    @contextmanager
    def write_part(self, name: str) -> Iterator[None]:
        """Collect the operations of the block into the graph `name`."""
        self._names = (f"{name}_weight_{number}" for number in count())
        with (self._folder / f"{name}.data").open("wb") as file:
            self.graph = Graph(name, InitializerStore(file))
            yield
        self.graph.save(self._folder / f"{name}.onnx")

    def choose_encoding(self, samples: Sequence[Floats]) -> Encoding:
        """Return the encoding of an activation that has these samples."""
        return FLOAT16

    def choose_score_encodings(self, largest_score: float) -> ScoreEncodings:
        """Return the encodings of an attention whose samples have no larger score."""
        return ScoreEncodings(FLOAT16, FLOAT16, FLOAT16, FLOAT16, mask_floor=-1e4)

    def choose_constant_encoding(self, values: Floats) -> Encoding:
        """Return the encoding of a bias or a table."""
        if np.abs(values).max() > _LARGEST_FP16:
            raise BuildError("The checkpoint has weights beyond fp16. Set `precision: w8a16`.")
        return FLOAT16

    def rebase(self, rows: Floats) -> Floats:
        """Return rows of the checkpoint's residual stream as the graphs' stream holds them."""
        return rows

    def rebase_writer(self, linear: Linear) -> Linear:
        """Return a layer that writes to the graphs' residual stream what `linear` would."""
        return linear

    def rebase_reader(self, norm: Norm, linear: Linear) -> Linear:
        """Return the layer that, behind `normalize`, gives what `linear` gives behind `norm`."""
        return linear

    def enter_stream(self, x: Value) -> Value:
        """Start the residual stream with a value that no linear layer has written."""
        return x

    def measure_balance(self, x: Value, linear: Linear, rope_heads: int = 0) -> Balance:
        """Say how to store the keys or values that `linear` makes of `x`."""
        return Balance(np.zeros_like(linear.bias), np.ones_like(linear.bias))

    def narrow(self, x: Value) -> Value:
        """Give balanced keys or values the type in which attention takes them."""
        return x

    def constant(self, values: Floats) -> Tensor:
        """Add a bias or a table."""
        encoding = self.choose_constant_encoding(values)
        return self.graph.constant(next(self._names), encoding.encode(values), encoding)

    def emit(
        self,
        kind: str,
        inputs: Sequence[Tensor | str],
        like: Value,
        samples: Sequence[Floats],
        **attributes: object,
    ) -> Value:
        """Add an operator whose output has the shape of `like`, and these samples."""
        tensor = self.graph.op(kind, inputs, self.choose_encoding(samples), **attributes)
        return replace(like, tensor=tensor, samples=samples)

    def map(self, function: Callable[[Floats], Floats], x: Value) -> list[Floats]:
        """Apply a function to each sample of `x`."""
        return self.workers.map(function, x.samples)

    def input(self, name: str, rows: int, channels: int, samples: Sequence[Floats]) -> Value:
        """Declare an input of the graph."""
        tensor = self.graph.input(name, [1, rows, channels], self.choose_encoding(samples))
        return Value(tensor, rows, channels, samples)

    def input_mask(self, name: str, rows: int, keys: int, samples: Sequence[Floats]) -> Value:
        """Declare an input that is 0 where a row sees a key, and -1 where it does not."""
        return Value(
            self.graph.input(name, [1, rows, keys], self.mask_encoding), rows, keys, samples
        )

    def output(self, x: Value, name: str) -> None:
        """Make `x` an output. The graph must not use it afterwards, but the next one may."""
        self.graph.output(x.tensor, name, x.shape)

    def take_over(self, x: Value, name: str) -> Value:
        """Declare as an input what an earlier graph has as its input or output `name`."""
        return replace(x, tensor=self.graph.input(name, x.shape, x.tensor.encoding))

    def add(self, left: Value, right: Value) -> Value:
        """Emit an Add."""
        samples = [a + b for a, b in zip(left.samples, right.samples, strict=True)]
        return self.emit("Add", [left.tensor, right.tensor], left, samples)

    def multiply(self, left: Value, right: Value) -> Value:
        """Emit a Mul."""
        samples = [a * b for a, b in zip(left.samples, right.samples, strict=True)]
        return self.emit("Mul", [left.tensor, right.tensor], left, samples)

    def add_constant(self, x: Value, values: Floats) -> Value:
        """Add a bias to each row, or a table with a row for each."""
        samples = [sample + values for sample in x.samples]
        return self.emit("Add", [x.tensor, self.constant(values)], x, samples)

    def linear(self, x: Value, linear: Linear) -> Value:
        """Emit a MatMul, and an Add for any bias."""
        like = replace(x, channels=len(linear.weight))
        product = self.emit("MatMul", [x.tensor, self.constant(linear.weight.T)], like, ())
        return self.add_constant(product, linear.bias) if linear.bias.any() else product

    def normalize(self, x: Value, norm: Norm) -> Value:
        """Emit a norm. The layers that read it must come from `rebase_reader`."""
        weights = [norm.weight, norm.bias] if norm.subtracts_mean else [norm.weight]
        inputs = [x.tensor, *map(self.constant, weights)]
        return self.emit(name_norm_operator(norm), inputs, x, (), axis=-1, epsilon=norm.epsilon)

    def activate(self, x: Value, activation: Activation) -> Value:
        """Emit a Gelu, or SiLU as a Sigmoid and a Mul."""
        samples = self.map(partial(reference.activate, activation=activation), x)
        if activation == "silu":
            sigmoid = self.graph.op("Sigmoid", [x.tensor], self.probability_encoding)
            return self.emit("Mul", [x.tensor, sigmoid], x, samples)
        form = "tanh" if activation == "gelu_tanh" else "none"
        return self.emit("Gelu", [x.tensor], x, samples, approximate=form)

    def join_rows(self, x: Value, group: int) -> Value:
        """Lay each run of `group` rows side by side."""
        rows, channels = x.rows // group, x.channels * group
        samples = [sample.reshape(-1, channels) for sample in x.samples]
        return Value(self.graph.reshape(x.tensor, 1, rows, channels), rows, channels, samples)

    def unfold(self, x: Value, stride: int) -> Value:
        """Lay the three rows that a padded convolution takes at each step side by side."""
        graph, encoding = self.graph, x.tensor.encoding
        zeros = encoding.encode(np.zeros((1, 1, x.channels), np.float32))
        padding = graph.constant(next(self._names), zeros, encoding)
        padded = graph.concat([padding, x.tensor, padding], 1)
        taps = []
        for start in range(3):
            bounds = map(graph.integers, (start, start + x.rows, 1, stride))
            taps.append(graph.op("Slice", [padded, *bounds], encoding))
        samples = [reference.unfold(sample, stride) for sample in x.samples]
        return Value(graph.concat(taps, 2), x.rows // stride, 3 * x.channels, samples)


def name_norm_operator(norm: Norm) -> str:
    """Return the ONNX operator of a norm."""
    return "LayerNormalization" if norm.subtracts_mean else "SimplifiedLayerNormalization"
