"""Asking libQnnSystem about a context binary. Call it in a child process: bad input can crash it.

Offsets are those of 64-bit little-endian hosts. The result has the keys and the nesting of
qnn-context-binary-utility's JSON.
"""

import ctypes
import mmap
import struct
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_qnn

from npu_assets.base.errors import BuildError
from npu_assets.qnn.datatypes import NAME_OF_CODE

_GRAPH_STRIDE, _TENSOR_STRIDE = 88, 144
_BODY = 8  # a versioned structure is an enum, padding, then the body
_DEFINED, _SCALE_OFFSET = 1, 0
_MAX_ITEMS = 100_000


class _Struct:
    """This reads the fields of a C structure by offset."""

    def __init__(self, address: int) -> None:
        self._address = address

    def at(self, offset: int) -> "_Struct":
        return _Struct(self._address + offset)

    def read(self, layout: str, offset: int = 0) -> tuple[Any, ...]:
        data = ctypes.string_at(self._address + offset, struct.calcsize(f"<{layout}"))
        return struct.unpack(f"<{layout}", data)

    def u32(self, offset: int = 0) -> int:
        return int(self.read("I", offset)[0])

    def u64(self, offset: int = 0) -> int:
        return int(self.read("Q", offset)[0])

    def follow(self, offset: int = 0) -> "_Struct":
        return _Struct(self.u64(offset))

    def text(self, offset: int) -> str:
        pointer = self.u64(offset)
        return ctypes.string_at(pointer).decode(errors="replace") if pointer else ""

    def release(self, offset: int) -> str:
        return ".".join(map(str, self.read("3I", offset)))

    def array(self, count: int, pointer: int, stride: int) -> list["_Struct"]:
        if self.u32(count) > _MAX_ITEMS:  # the library passes a damaged count on
            raise BuildError(f"it claims a list of {self.u32(count):,} items")
        return [self.follow(pointer).at(i * stride) for i in range(self.u32(count))]

    def version(self, what: str, newest: int) -> int:
        if not 1 <= (version := self.u32()) <= newest:
            raise BuildError(f"its {what} has version {version}, which this reader does not know")
        return version


def _read_quantization(params: _Struct) -> dict[str, Any]:
    definition, encoding, scale, offset = params.read("IIfi")
    if definition != _DEFINED:  # old SDKs leave the other fields at zero
        return {
            "definition": "QNN_DEFINITION_UNDEFINED",
            "quantizationEncoding": "QNN_QUANTIZATION_ENCODING_UNDEFINED",
        }
    if encoding != _SCALE_OFFSET:
        raise BuildError("an input or output has a per-axis or block encoding")
    return {
        "definition": "QNN_DEFINITION_DEFINED",
        "quantizationEncoding": "QNN_QUANTIZATION_ENCODING_SCALE_OFFSET",
        "scaleOffset": {"scale": scale, "offset": offset},
    }


def _read_tensor(tensor: _Struct) -> dict[str, Any]:
    version, body = tensor.version("tensor", 2), tensor.at(_BODY)
    if body.u32(24) not in NAME_OF_CODE:
        raise BuildError(f"{body.text(8)} has the unknown data type {body.u32(24):#x}")
    info = {
        "id": body.u32(0),
        "name": body.text(8),
        "type": "QNN_TENSOR_TYPE_APP_" + ("READ" if body.u32(16) else "WRITE"),
        "dataFormat": body.u32(20) or "QNN_TENSOR_DATA_FORMAT_FLAT_BUFFER",
        "dataType": NAME_OF_CODE[body.u32(24)],
        "rank": body.u32(72),
        "dimensions": [size.u32() for size in body.array(72, 80, 4)],
        "memType": body.u32(88) or "QNN_TENSORMEMTYPE_RAW",
        "quantizeParams": _read_quantization(body.at(32)),
    }
    return {"version": f"QNN_TENSOR_VERSION_{version}", "info": info}


def _read_blobs(size: int, blob: _Struct) -> dict[str, Any]:
    found: dict[str, Any] = {"graphBlobInfoSize": size}
    if size >= 40:
        vtcm = blob.u32(16)  # documented in MB, but some SDKs store bytes
        found["graphBlobInfo"] = {
            "version": "QNN_SYSTEM_CONTEXT_HTP_GRAPH_INFO_BLOB_VERSION_V1",
            "info": {
                "spillFillBufferSize": blob.u64(8),
                "optimizationLevel": blob.u32(20),
                "vtcmSize": vtcm >> 20 or vtcm,
                "htpDlbc": blob.read("B", 24)[0],
                "numHvxThreads": blob.u64(32),
            },
        }
    if size >= 112:
        sizes = ("ioTensor", "opData", "const", "ddrTensor", "sharedWeights")
        found["graphBlobInfoV2"] = {
            "version": "QNN_SYSTEM_CONTEXT_HTP_GRAPH_INFO_BLOB_VERSION_V2",
            "nativeKChannelSize": blob.u64(48),
            "nativeVChannelSize": blob.u64(56),
            "isSafeShareIO": blob.u32(64),
            **{f"{name}Size": blob.u64(72 + 8 * i) for i, name in enumerate(sizes)},
        }
    return found


def _read_graph(graph: _Struct) -> dict[str, Any]:
    version, body = graph.version("graph info", 3), graph.at(_BODY)
    info: dict[str, Any] = {"graphName": body.text(0)}
    for kind, offset in (("Inputs", 8), ("Outputs", 24)):
        tensors = [_read_tensor(item) for item in body.array(offset, offset + 8, _TENSOR_STRIDE)]
        info |= {f"numGraph{kind}": len(tensors), f"graph{kind}": tensors}
    if version >= 3:
        info |= _read_blobs(body.u32(56), body.follow(64))
    return {"version": f"QNN_SYSTEM_CONTEXT_GRAPH_INFO_VERSION_{version}", "info": info}


def _read_binary(binary: _Struct) -> dict[str, Any]:
    version, body = binary.version("binary info", 3), binary.at(_BODY)
    blob_version, blob_size, graphs = (48, 64, 88) if version == 3 else (60, 88, 112)
    info: dict[str, Any] = {
        "backendId": body.u32(0),
        "buildId": body.text(8),
        "coreApiVersion": body.release(16),
        "backendApiVersion": body.release(28),
        "socVersion": body.text(40),
        "contextBlobVersion": body.release(blob_version),
        "contextBlobSize": body.u64(blob_size),
        "numGraphs": body.u32(graphs),
        "graphs": [_read_graph(item) for item in body.array(graphs, graphs + 8, _GRAPH_STRIDE)],
    }
    if version == 3:
        info["contextMetadataSize"] = body.u32(112)
        if body.u32(112) >= 8:
            info["contextMetadata"] = {
                "version": "QNN_SYSTEM_CONTEXT_HTP_CONTEXT_INFO_BLOB_VERSION_V1",
                "info": {"dspArch": body.follow(120).u32(4)},
            }
        info["socModel"] = body.u32(128)
    return {
        "header": {"artifact_type": "CONTEXT_BINARY_INFO"},
        "version": f"QNN_SYSTEM_CONTEXT_BINARY_INFO_VERSION_{version}",
        "info": info,
    }


def _call(address: int, *arguments: Any) -> int:
    function = ctypes.CFUNCTYPE(ctypes.c_uint64, *[ctypes.c_void_p] * len(arguments))(address)
    return int(function(*arguments))


def _load_provider() -> _Struct:
    library = ctypes.CDLL(
        str(Path(onnxruntime_qnn.get_qnn_htp_path()).with_name("libQnnSystem.so"))
    )
    providers, count = ctypes.c_void_p(), ctypes.c_uint32()
    library.QnnSystemInterface_getProviders(ctypes.byref(providers), ctypes.byref(count))
    if not (providers.value and count.value):
        raise BuildError("libQnnSystem offers no interface on this host")
    return _Struct(providers.value).follow()


def describe(binary: Path) -> dict[str, Any]:
    """Return the metadata of `binary`. A `BuildError` holds only the reason why there is none."""
    size = binary.stat().st_size
    if not size:
        raise BuildError("it is empty")
    provider, handle, info = _load_provider(), ctypes.c_void_p(), ctypes.c_void_p()
    with binary.open("rb") as file:
        content = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    status = _call(provider.u64(32), ctypes.byref(handle)) or _call(
        provider.u64(48), handle, content.ctypes.data, size, ctypes.byref(info)
    )
    if status or not info.value:
        raise BuildError(f"Qualcomm's library refuses it with error {status}")
    document = _read_binary(_Struct(info.value))
    _call(provider.u64(56), handle)
    if size < document["info"]["contextBlobSize"]:
        raise BuildError(f"it has {size:,} bytes of over {document['info']['contextBlobSize']:,}")
    return document
