"""State dicts in the layout of `torch.save`, written without PyTorch."""

import io
import pickle
import sys
import zipfile
from collections import OrderedDict
from types import ModuleType
from unittest import mock

import numpy as np

TORCH, UTILS = ModuleType("torch"), ModuleType("torch._utils")


def _declare(module, name):
    setattr(module, name, type(name, (), {"__module__": module.__name__}))
    return getattr(module, name)


REBUILD = _declare(UTILS, "_rebuild_tensor_v2")
STORAGES = {
    "bfloat16": _declare(TORCH, "BFloat16Storage"),
    "float32": _declare(TORCH, "FloatStorage"),
}


class _Pickler(pickle.Pickler):
    """Each tensor lies transposed in its storage, behind one spare value."""

    def __init__(self, file):
        super().__init__(file, 2)
        self.storages = []

    def reducer_override(self, value):
        if not isinstance(value, np.ndarray):
            return NotImplemented
        self.storages.append(np.concatenate([value.ravel()[:1], value.T.ravel()]))
        strides = tuple(step // value.itemsize for step in np.asfortranarray(value).strides)
        return REBUILD, (slice(len(self.storages) - 1), 1, value.shape, strides, False, {})

    def persistent_id(self, value):
        if not isinstance(value, slice):
            return None
        storage = self.storages[value.stop]
        return "storage", STORAGES[storage.dtype.name], str(value.stop), "cpu", storage.size


def save_torch_file(tensors, path):
    pickler = _Pickler(data := io.BytesIO())
    with mock.patch.dict(sys.modules, {"torch": TORCH, "torch._utils": UTILS}):
        pickler.dump(OrderedDict(tensors))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", data.getvalue())
        for number, storage in enumerate(pickler.storages):
            archive.writestr(f"archive/data/{number}", storage.tobytes())
