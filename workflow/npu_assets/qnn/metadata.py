"""What a context binary says about itself, read from any of the JSON layouts in use."""

import math
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.versions import parse_release
from npu_assets.qnn.datatypes import DTYPE_OF_NAME, NAME_OF_CODE

CONVERTER_GRAPH = "QnnContext"
UNKNOWN_BUILD = "unknown"

_Name = Annotated[str, Field(min_length=1)]
_Extent = Annotated[int, Field(gt=0, lt=1 << 32)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Tensor(_Record):
    """This is a graph's input or output. If quantised, real = (stored - zero_point) * scale."""

    name: _Name
    dtype: str
    shape: tuple[_Extent, ...]
    scale: float | None = None
    zero_point: int = 0

    @property
    def nbytes(self) -> int:
        """The size of the tensor's stored values."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def encoding(self) -> str:
        """The type, scale and zero point in words; equal words mean equal encodings."""
        quantized = f" with scale {self.scale!r}, zero point {self.zero_point}"
        return self.dtype + (quantized if self.scale else "")


class Graph(_Record):
    """Tensors are in the order of their ids. A figure that the binary lacks is `None`."""

    name: _Name
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    vtcm_mb: NonNegativeInt | None = None
    optimization_level: NonNegativeInt | None = None
    spill_fill_bytes: NonNegativeInt | None = None
    ddr_tensor_bytes: NonNegativeInt | None = None
    shared_weights_bytes: NonNegativeInt | None = None
    io_tensor_bytes: NonNegativeInt | None = None

    @model_validator(mode="after")
    def _usable(self) -> Self:
        names = [tensor.name for tensor in (*self.inputs, *self.outputs)]
        if not (self.inputs and self.outputs) or len(set(names)) < len(names):
            raise ValueError(f"{self.name} needs inputs and outputs, each with its own name")
        return self


class Metadata(_Record):
    """A context binary declares its graphs, and the SDK and chip that it was compiled for."""

    graphs: tuple[Graph, ...]
    build_id: _Name = UNKNOWN_BUILD
    soc_model: PositiveInt | None = None
    hexagon: PositiveInt | None = None
    blob_bytes: NonNegativeInt | None = None
    from_converter: bool = False

    @property
    def shares_weights(self) -> bool:
        """Whether any graph uses weights that are stored once for several."""
        return any(graph.shared_weights_bytes for graph in self.graphs)

    @property
    def io_bytes(self) -> int:
        """The I/O buffers of all graphs, as declared, or else as their tensors add up."""
        return sum(
            graph.io_tensor_bytes or sum(t.nbytes for t in (*graph.inputs, *graph.outputs))
            for graph in self.graphs
        )


def extract_sdk_version(build_id: str) -> str | None:
    """Return the release in a build id, such as "2.45.0" in "v2.45.0.260326154327"."""
    release = parse_release(build_id)
    return ".".join(map(str, release)) if len(release) == 3 else None


def _unwrap(versioned: Any) -> dict[str, Any]:
    """Return a versioned record's fields. The flat layout has no `info` level around them."""
    return dict(versioned.get("info", versioned))


def _parse_tensor(name: str, kind: str, shape: Any, encoding: Any) -> Tensor:
    if kind not in DTYPE_OF_NAME:
        raise ValueError(f"{name} has the unsupported data type {kind}")
    tensor = Tensor(name=name, dtype=DTYPE_OF_NAME[kind], shape=shape)
    if "FIXED_POINT" not in kind:
        return tensor
    if encoding is None:
        raise ValueError(f"{name} needs one scale and offset; per-axis encodings are not supported")
    scale, zero_point = float(encoding["scale"]), -int(encoding["offset"])
    limits, floats = np.iinfo(tensor.dtype), np.finfo(np.float32)
    if not (float(floats.tiny) <= scale <= float(floats.max)):
        raise ValueError(f"{name} has the scale {scale}")
    if not limits.min <= zero_point <= limits.max:
        raise ValueError(f"{name} has the offset {-zero_point}, which {tensor.dtype} cannot hold")
    return tensor.model_copy(update={"scale": float(np.float32(scale)), "zero_point": zero_point})


def _parse_tensors(listed: Any) -> tuple[Tensor, ...]:
    bodies = sorted(map(_unwrap, listed), key=lambda body: int(body.get("id", 0)))
    return tuple(
        _parse_tensor(
            body["name"],
            body["dataType"],
            body["dimensions"],
            _unwrap(body.get("quantizeParams", {})).get("scaleOffset"),
        )
        for body in bodies
    )


def _parse_graph(versioned: Any) -> Graph:
    body = _unwrap(versioned)
    blob = _unwrap(body.get("graphBlobInfo") or {}) | _unwrap(body.get("graphBlobInfoV2") or {})
    return Graph(
        name=body["graphName"],
        inputs=_parse_tensors(body["graphInputs"]),
        outputs=_parse_tensors(body["graphOutputs"]),
        vtcm_mb=blob.get("vtcmSize"),
        optimization_level=blob.get("optimizationLevel"),
        spill_fill_bytes=blob.get("spillFillBufferSize"),
        ddr_tensor_bytes=blob.get("ddrTensorSize"),
        shared_weights_bytes=blob.get("sharedWeightsSize"),
        io_tensor_bytes=blob.get("ioTensorSize"),
    )


def _from_utility(document: Any) -> Metadata:
    body = _unwrap(document)
    if not body["graphs"]:
        raise ValueError("it lists no graph")
    return Metadata(
        graphs=tuple(map(_parse_graph, body["graphs"])),
        build_id=body.get("buildId") or UNKNOWN_BUILD,
        soc_model=body.get("socModel") or None,
        hexagon=_unwrap(body.get("contextMetadata") or {}).get("dspArch") or None,
        blob_bytes=body.get("contextBlobSize"),
    )


def _from_converter(document: Any) -> Metadata:
    ordered = sorted(document["graph"]["tensors"].items(), key=lambda item: int(item[1]["id"]))

    def of_type(role: int) -> tuple[Tensor, ...]:
        return tuple(
            _parse_tensor(
                name,
                NAME_OF_CODE.get(body["data_type"], str(body["data_type"])),
                body["dims"],
                body.get("quant_params", {}).get("scale_offset"),
            )
            for name, body in ordered
            if body["type"] == role
        )

    graph = Graph(name=CONVERTER_GRAPH, inputs=of_type(0), outputs=of_type(1))
    return Metadata(graphs=(graph,), from_converter=True)


def parse_metadata(document: dict[str, Any], origin: object) -> Metadata:
    """Parse the utility's or a converter's JSON. `origin` names the document in messages."""
    try:
        return (_from_converter if "graph" in document else _from_utility)(document)
    except KeyError as error:
        fault = f"the key {error} is missing"
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        fault = f"{where}: {first['msg']}" if where else first["msg"].removeprefix("Value error, ")
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        fault = str(error)
    raise BuildError(
        f"{origin} is not usable context-binary metadata: {fault}. Write it anew with"
        " `npu-assets inspect`."
    )


def read_metadata(path: Path) -> Metadata:
    """Read qnn-context-binary-utility's JSON, in either layout, or a converter's *_net.json."""
    return parse_metadata(files.read_json(path), path)
