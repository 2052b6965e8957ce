"""An NPU graph is rewritten here to give the same numbers quickly on a CPU.

As it stands it unpacks every weight and the whole cache for each token. Here products take packed
weights, values move as integers, and attention stops at the last slot that the mask lets through.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from npu_assets.base.onnx_graph import CONTRIB
from npu_assets.graphs.qdq import InitializerStore
from npu_assets.qnn.ports import Port, slot_axis
from npu_assets.quantize.arithmetic import copy_transposed
from npu_assets.quantize.widths import TILE

_DATA_MOVEMENT_OPS = ("Reshape", "Transpose", "Slice", "Concat", "Gather")
_DIGIT_WEIGHTS = np.array([1 << 12, 1 << 6, 1], np.int32)
_LARGEST_BLOCK, _SMALLEST_BLOCK = 256, 16
_INT8_KERNEL = 4  # an `accuracy_level` of MatMulNBits


def _read_tensor(tensor: TensorProto, folder: Path) -> NDArray[Any]:
    """ONNX's own reader refuses files that have a second name, and is slow at 4 bits."""
    if place := {entry.key: entry.value for entry in tensor.external_data}:
        where = folder / place["location"], np.uint8, int(place["length"])
        data = np.fromfile(*where, offset=int(place["offset"]))
    else:
        data = np.frombuffer(tensor.raw_data, np.uint8)
    if tensor.data_type != TensorProto.INT4:
        return data.view(helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(tensor.dims)
    pairs = np.stack([data << 4, data], axis=1).view(np.int8) >> 4
    return pairs.ravel()[: np.prod(tensor.dims)].reshape(tensor.dims)


class _Rewriter:
    def __init__(
        self, graph: onnx.GraphProto, inputs: Sequence[Port], folder: Path, store: InitializerStore
    ) -> None:
        self._graph, self._folder, self._store = graph, folder, store
        self._inputs = inputs
        self._is_one_token = any(port.role == "hidden" and port.shape[1] == 1 for port in inputs)
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._producers = {node.output[0]: node for node in graph.node}
        self._renamed: dict[str, str] = {}
        self._kept_columns: Sequence[tuple[Any, Any]] = ()
        self._trimmed_masks: dict[str, str] = {}
        self._digits: dict[str, str] = {}
        self._terms: dict[str, str] = {}
        self.nodes: list[onnx.NodeProto] = []

    def _add_node(self, kind: str, *inputs: Any, out: str = "", **attributes: Any) -> str:
        name = out or f"{self._graph.name}_cpu_{len(self.nodes)}"
        given = [x if isinstance(x, str) else self._add_constant(np.asarray(x)) for x in inputs]
        self.nodes.append(helper.make_node(kind, given, [name], **attributes))
        return name

    def _add_constant(self, values: NDArray[Any]) -> str:
        return self._store.add(f"{values.dtype}{values.shape}{values.tobytes().hex()}", values)

    def _read(self, name: str) -> NDArray[Any]:
        return _read_tensor(self._constants[name], self._folder)

    def _trim_kv_cache(self) -> None:
        """Cut the cache after the last slot that any row sees."""
        masks = sorted((p for p in self._inputs if p.role == "mask"), key=lambda p: p.prefix)
        caches = [
            (port, port.state.kind) for port in self._inputs if port.state and port.state.is_cache
        ]
        if not caches:
            return
        op = self._add_node
        *_, window, context = masks[0].shape
        past, ends = context - window, []
        places = self._store.add(f"places_{past}", np.arange(1, past + 1, dtype=np.float32))
        for mask in masks:
            columns = op("Cast", op("Slice", mask.name, [0], [past], [3]), to=TensorProto.FLOAT)
            is_seen = op("Sign", op("ReduceMax", columns, [0, 1, 2], keepdims=0))
            ends.append(op("ReduceMax", op("Mul", is_seen, places)))
        used = op("Cast", op("Max", *ends, np.ones(1, np.float32)), to=TensorProto.INT64)
        for port, kind in caches:
            self._renamed[port.name] = op("Slice", port.name, [0], used, [slot_axis(kind)])
        self._kept_columns = ([0], used), ([past], [context])

    def _find_masking_nodes(self) -> Iterator[str]:
        """Name the nodes that add a mask to attention's scores."""
        for node in self._graph.node:
            if node.op_type == "Softmax":
                while node.op_type != "Add":
                    node = self._producers[node.input[0]]
                yield node.name

    def _trim_mask(self, mask: str) -> str:
        """Cut a mask as the KV cache was cut. Nodes that derive others from it need it whole."""
        if mask not in self._trimmed_masks:
            columns = [self._add_node("Slice", mask, *span, [3]) for span in self._kept_columns]
            self._trimmed_masks[mask] = self._add_node("Concat", *columns, axis=3)
        return self._trimmed_masks[mask]

    def _split_into_int8_terms(self, x: str, inputs: int, block: int) -> str:
        """Return one token as two rows that add up to it, each of which survives 8-bit rounding.

        The first is rounded just as MatMulNBits will round it, by the peak of each block. The
        second is the rest, whose own rounding is then below a 16-bit step.
        """
        if x not in self._terms:
            op = self._add_node
            blocks = op("Reshape", op("Pad", x, [0, 0, 0, 0, 0, -inputs % block]), [1, -1, block])
            peaks = op("Max", op("ReduceMax", op("Abs", blocks), [2]), np.float32(1e-30))
            steps = op("Div", peaks, np.float32(127))
            coarse = op("Mul", op("Round", op("Div", blocks, steps)), steps)
            both = op("Concat", coarse, op("Sub", blocks, coarse), axis=0)
            self._terms[x] = op("Reshape", both, [1, 2, -1])
        return self._terms[x]

    def _multiply_int4(self, x: str, weights: onnx.NodeProto, out: str) -> None:
        """Multiply `x` by 4-bit weights with MatMulNBits, which takes them packed.

        For one token its integer kernel is four times as fast as the float one, even on two rows.
        """
        op, (name, scale) = self._add_node, weights.input[:2]
        inputs, outputs = self._constants[name].dims
        block = int(np.clip(1 << inputs.bit_length() - 1, _SMALLEST_BLOCK, _LARGEST_BLOCK))
        padding = -inputs % block
        if f"{name}_packed" not in self._store.tensors:
            codes = np.pad(copy_transposed(self._read(name)), ((0, 0), (0, padding))) + 8
            nibbles = codes.view(np.uint8)
            packed = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).reshape(outputs, -1, block // 2)
            scales = np.broadcast_to(self._read(scale)[:, None], packed.shape[:2])
            self._store.add(f"{name}_packed", packed)
            self._store.add(f"{name}_scales", scales)
        operands = f"{name}_packed", f"{name}_scales"
        sizes = {"N": outputs, "bits": 4, "block_size": block, "domain": CONTRIB}
        if not self._is_one_token:
            op("MatMulNBits", x, *operands, out=out, K=inputs, **sizes)
            return
        terms = self._split_into_int8_terms(x, inputs, block)
        sizes |= {"K": inputs + padding, "accuracy_level": _INT8_KERNEL}
        op("ReduceSum", op("MatMulNBits", terms, *operands, **sizes), [1], out=out)

    def _multiply_int8(self, x: onnx.NodeProto, weights: onnx.NodeProto, out: str) -> None:
        """Multiply `x` by 8-bit weights exactly, in integers.

        A 16-bit input goes in as three digits, too small to saturate any CPU's sums.
        """
        op, (name, scale) = self._add_node, weights.input[:2]
        source = x.input[0]
        if source not in self._digits:
            shifted = op(
                "Div", op("Cast", source, to=TensorProto.INT32), _DIGIT_WEIGHTS[:, None, None]
            )
            low = op("Cast", shifted, to=TensorProto.UINT8)
            self._digits[source] = op("BitwiseAnd", low, np.uint8(_DIGIT_WEIGHTS[1] - 1))
        step, zero = (self._read(number) for number in x.input[1:])
        sums = self._read(name).sum(axis=0, dtype=np.int64) * self._read(scale) * step
        bias = (sums * -float(zero) / _DIGIT_WEIGHTS.sum()).astype(np.float32)
        given = name, x.input[1], scale, "", "", self._store.add(f"{name}_{step}_{zero}", bias)
        each = op("MatMulIntegerToFloat", self._digits[source], *given, domain=CONTRIB)
        whole = op(
            "MatMul",
            _DIGIT_WEIGHTS.astype(np.float32),
            op("Reshape", each, [len(_DIGIT_WEIGHTS), -1]),
        )
        op("Reshape", whole, [1, -1, len(bias)], out=out)

    def _rewrite(self, node: onnx.NodeProto) -> bool:
        producers = [self._producers.get(name) for name in node.input]
        if node.op_type == "MatMul" and producers[0] and producers[1]:
            if not (weights := self._constants.get(producers[1].input[0])):
                return False
            if weights.data_type == TensorProto.INT4:
                self._multiply_int4(node.input[0], producers[1], node.output[0])
            elif weights.dims[0] <= TILE:  # so few inputs, as a frame has, are quicker in float
                return False
            else:
                self._multiply_int8(producers[0], producers[1], node.output[0])
            return True
        if (
            node.op_type == "QuantizeLinear"
            and (move := producers[0])
            and move.op_type in _DATA_MOVEMENT_OPS
        ):
            sources = [self._producers.get(name) for name in move.input]
            if all(made.input[1:] == node.input[1:] for made in sources if made):
                pairs = zip(sources, move.input, strict=True)
                self._add_node(
                    move.op_type, *(m.input[0] if m else n for m, n in pairs), out=node.output[0]
                )
                self.nodes[-1].attribute.extend(move.attribute)
                return True
        return False

    def _list_needed_nodes(self) -> Iterator[onnx.NodeProto]:
        wanted = {value.name for value in self._graph.output}
        for node in reversed(self.nodes):
            if node.output[0] in wanted:
                wanted.update(node.input)
                yield node

    def build_graph(self) -> onnx.GraphProto:
        self._trim_kv_cache()
        masking = set(self._find_masking_nodes()) if self._kept_columns else set()
        for node in self._graph.node:
            node.input[:] = [self._renamed.get(name, name) for name in node.input]
            if node.name in masking:
                node.input[1] = self._trim_mask(node.input[1])
            if not self._rewrite(node):
                self.nodes.append(node)
        nodes = list(self._list_needed_nodes())[::-1]
        used = dict.fromkeys(name for node in nodes for name in node.input)
        for name in (name for name in used if name in self._constants):
            if name not in self._store.tensors:
                self._store.add(name, self._read(name))
        constants = [self._store.tensors[name] for name in used if name in self._store.tensors]
        sides = self._graph.input, self._graph.output
        return helper.make_graph(nodes, self._graph.name, *sides, constants)


def rewrite_for_cpu(
    graph: onnx.GraphProto, inputs: Sequence[Port], folder: Path, store: InitializerStore
) -> onnx.GraphProto:
    """Rewrite `graph`, which is used up. `folder` has its weights, and `store` gets them anew."""
    return _Rewriter(graph, inputs, folder, store).build_graph()
