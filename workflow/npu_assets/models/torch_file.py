"""Where the tensors lie in a file that `torch.save` wrote, which is a zip with a pickle in it.

The pickle is read as data. The few names that a state dict needs get inert stand-ins, and any other
is refused, so nothing is imported or run.
"""

import math
import os
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from npu_assets.base.errors import BuildError

# Each of PyTorch's storage classes, with its type as safetensors names it, and as NumPy does.
_STORAGES: dict[str, tuple[str, Any]] = {
    "BFloat16Storage": ("BF16", ml_dtypes.bfloat16),
    "HalfStorage": ("F16", np.float16),
    "FloatStorage": ("F32", np.float32),
    "DoubleStorage": ("F64", np.float64),
    "CharStorage": ("I8", np.int8),
    "ByteStorage": ("U8", np.uint8),
    "BoolStorage": ("BOOL", np.bool_),
    "IntStorage": ("I32", np.int32),
    "LongStorage": ("I64", np.int64),
}
_NAME_AND_EXTRA_SIZES, _SIZES_AT = struct.Struct("<HH"), 26  # in a zip member's own header
_SAVE_AGAIN = "Save the model again with `save_pretrained`, which writes safetensors."


class _Storage(NamedTuple):
    kind: str
    start: int
    size: int


class TensorView(NamedTuple):
    """A view is a tensor within one of the file's storages. Its offset and strides count values."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def dtype(self) -> str:
        """The type of the values, as safetensors names it."""
        return _STORAGES[self.storage.kind][0]

    def map(self, path: Path) -> NDArray[Any]:
        """Return the values, mapped from the file. NumPy refuses a view that leaves its storage."""
        dtype = np.dtype(_STORAGES[self.storage.kind][1])
        if not math.prod(self.shape):
            return np.empty(self.shape, dtype)
        data = np.memmap(path, np.uint8, "r", self.storage.start, self.storage.size)
        strides = [stride * dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, dtype, data, self.offset * dtype.itemsize, strides)


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, path: Path, data: IO[bytes], locate: Callable[[str], tuple[int, int]]
    ) -> None:
        super().__init__(data)
        self._path, self._locate = path, locate

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: TensorView(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGES:
                return name
        raise BuildError(
            f"{self._path} holds {f'{module}.{name}'!r:.80}, which is no tensor. It was not run."
            f" {_SAVE_AGAIN}"
        )

    def persistent_load(self, saved: Any) -> _Storage:
        _, kind, key, *_ = saved
        return _Storage(kind, *self._locate(key))


def _unpickle(path: Path) -> Any:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        root = archive.namelist()[0].partition("/")[0]

        def locate(key: str) -> tuple[int, int]:
            member = archive.getinfo(f"{root}/data/{key}")
            if member.compress_type != zipfile.ZIP_STORED:
                raise ValueError("its tensors are compressed")
            at = member.header_offset + _SIZES_AT
            sizes = os.pread(file.fileno(), _NAME_AND_EXTRA_SIZES.size, at)
            return at + len(sizes) + sum(_NAME_AND_EXTRA_SIZES.unpack(sizes)), member.file_size

        order = f"{root}/byteorder"
        if order in archive.namelist() and archive.read(order) != b"little":
            raise ValueError("its numbers are big-endian")
        with archive.open(f"{root}/data.pkl") as data:
            return _Unpickler(path, data, locate).load()


def list_views(path: Path) -> dict[str, TensorView]:
    """Return the tensors of a state dict by name, without reading their values."""
    try:
        views = dict(_unpickle(path))
        for name, view in views.items():
            if not (isinstance(name, str) and isinstance(view, TensorView)):
                raise BuildError(f"{path} holds {name!r:.80}, which is no tensor. {_SAVE_AGAIN}")
            view.map(path)
    except BuildError:
        raise
    except Exception as error:  # a damaged pickle can fail in any way
        raise BuildError(
            f"The weight file {path} is truncated, corrupt, or from before PyTorch 1.6 ({error})."
            f" {_SAVE_AGAIN}"
        ) from error
    return views
