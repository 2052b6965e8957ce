"""Giving compiled graphs exactly our names, where ONNX Runtime's provider would add a hash.

The provider has no option for that. But it reaches QNN through a table of functions, which it reads
only when its first session starts, so the entry for `graphCreate` is replaced before then.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import onnxruntime_qnn

from npu_assets.base.errors import BuildError

# In QnnInterface_t, whose layout holds for the whole of version 2 of the core API.
_CORE_MAJOR_OFFSET, _GRAPH_CREATE_OFFSET = 16, 160
_CORE_MAJOR = 2
_POINTER = ctypes.c_void_p
_GraphCreate = ctypes.CFUNCTYPE(ctypes.c_uint64, _POINTER, ctypes.c_char_p, _POINTER, _POINTER)
_callbacks: list[Any] = []  # QNN holds only their addresses


def _locate_interface() -> int:
    library = ctypes.CDLL(onnxruntime_qnn.get_qnn_htp_path())
    providers, count = ctypes.POINTER(_POINTER)(), ctypes.c_uint32()
    failed = library.QnnInterface_getProviders(ctypes.byref(providers), ctypes.byref(count))
    if (
        failed
        or ctypes.c_uint32.from_address(providers[0] + _CORE_MAJOR_OFFSET).value != _CORE_MAJOR
    ):
        raise BuildError("The compiler has an unknown QNN interface. Install npu-assets again.")
    return int(providers[0])


def cut_graph_names(names: Sequence[str]) -> None:
    """Have each graph that starts with one of `names` compiled under that name alone.

    That lasts as long as the process, which must not have started a session yet.
    """
    entry = _POINTER.from_address(_locate_interface() + _GRAPH_CREATE_OFFSET)
    original = entry.value or 0
    longest_first = sorted((name.encode() for name in names), key=len, reverse=True)

    def create_graph(context: int, given: bytes, config: int, handle: int) -> int:
        name = next((name for name in longest_first if given.startswith(name)), given)
        return int(_GraphCreate(original)(context, name, config, handle))

    _callbacks.append(_GraphCreate(create_graph))
    entry.value = ctypes.cast(_callbacks[-1], _POINTER).value
