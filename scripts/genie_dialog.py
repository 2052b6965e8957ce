"""Qualcomm's Genie, from the onnxruntime-qnn wheel, through its C interface.

Some faults abort the process, so use it in one of its own.
"""

import ctypes
import functools
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

CONFIG = "genie_config.json"
CONTEXT_FULL = 4

Logits = NDArray[np.float32]

_WHOLE, _REWIND = 0, 5
_ERRORS_ONLY = 1
_SAMPLER = "npu-assets"
_POINTER, _UINT = ctypes.c_void_p, ctypes.c_uint32
_OnText = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int, _POINTER)
_OnTokens = ctypes.CFUNCTYPE(None, _POINTER, _UINT, ctypes.c_int, _POINTER)
_OnLogits = ctypes.CFUNCTYPE(
    None, _UINT, ctypes.POINTER(ctypes.c_float), _UINT, ctypes.POINTER(ctypes.c_int32), _POINTER
)
_choosers: list[Callable[[Logits], int]] = []


def _file(name: str) -> Path:
    import onnxruntime_qnn

    # The x64 Windows wheel has a folder of libraries for each processor, and picks one itself.
    folder = Path(onnxruntime_qnn.get_library_path()).parent
    return folder / (f"{name}.dll" if sys.platform == "win32" else f"lib{name}.so")


def is_installed() -> bool:
    """Return whether this platform's packages include the Genie library."""
    try:
        return _file("Genie").is_file()
    except ImportError:
        return False


def _choose(size: int, logits: Any, count: int, tokens: Any, user: Any) -> None:
    tokens[0] = _choosers[-1](np.ctypeslib.as_array(logits, (size // 4,)).copy())


_sample = _OnLogits(_choose)


@functools.cache
def _library() -> ctypes.CDLL:
    folders = [str(_file("Genie").parent), os.environ.get("ADSP_LIBRARY_PATH")]
    os.environ["ADSP_LIBRARY_PATH"] = ";".join(filter(None, folders))
    # Genie opens these by their bare names, which finds them only once they are loaded.
    for name in ("QnnSystem", "QnnHtp", "QnnHtpNetRunExtensions"):
        if _file(name).is_file():
            ctypes.CDLL(str(_file(name)))
    genie = ctypes.CDLL(str(_file("Genie")))
    genie.GenieSampler_registerUserDataCallback(_SAMPLER.encode(), _sample, None)
    return genie


def _call(name: str, *arguments: object) -> int:
    status = int(getattr(_library(), name)(*arguments))
    if status not in (0, CONTEXT_FULL):
        raise RuntimeError(f"Genie refuses: {name} returned {status}.")
    return status


def read_config(bundle: Path, *, emulator: bool) -> dict[str, Any]:
    """On an emulator, the threads neither spin nor ask for a phone's cores."""
    config: dict[str, Any] = json.loads((bundle / CONFIG).read_bytes())
    if emulator:
        engine = config["dialog"]["engine"]
        engine["n-threads"] = 0
        engine["backend"]["QnnHtp"] |= {"poll": False, "cpu-mask": "0x0"}
    return config


def parse(config: dict[str, Any]) -> ctypes.c_void_p:
    """Genie checks every key here, and opens no file."""
    handle = _POINTER()
    _call("GenieDialogConfig_createFromJson", json.dumps(config).encode(), ctypes.byref(handle))
    return handle


class Dialog:
    """With `forcing`, only `score` works. The paths in `config` start at `bundle`."""

    def __init__(self, bundle: Path, config: dict[str, Any], *, forcing: bool = False) -> None:
        self._end: int = np.ravel(config["dialog"]["context"]["eos-token"])[0].item()
        if forcing:
            sampler = {"version": 1, "type": "custom", "callback-name": _SAMPLER}
            config = {"dialog": config["dialog"] | {"sampler": sampler}}
        self._handle, log, here = _POINTER(), _POINTER(), Path.cwd()
        parsed = parse(config)
        _call("GenieLog_create", None, None, _ERRORS_ONLY, ctypes.byref(log))
        _call("GenieDialogConfig_bindLogger", parsed, log)
        os.chdir(bundle)
        try:
            _call("GenieDialog_create", parsed, ctypes.byref(self._handle))
        finally:
            os.chdir(here)

    def close(self) -> None:
        """Free the dialog."""
        _call("GenieDialog_free", self._handle)

    def reset(self) -> None:
        """Clear the dialog's history."""
        _call("GenieDialog_reset", self._handle)

    def say(
        self, text: str, most: int, show: Callable[[bytes], object], *, rewind: bool = False
    ) -> bool:
        """Reply to formatted `text`; with `rewind`, to a whole conversation. False once full."""
        _call("GenieDialog_setMaxNumTokens", self._handle, most)
        callback = _OnText(lambda piece, code, user: show(piece or b"") and None)
        code = _REWIND if rewind else _WHOLE
        return not _call("GenieDialog_query", self._handle, text.encode(), code, callback, None)

    def score(
        self, prompt: Sequence[int] | str, forced: Sequence[int], *, rewind: bool = False
    ) -> Logits:
        """The logits after `prompt`, and after each of `forced`, which are no EOS."""
        rows: list[Logits] = []

        def choose(logits: Logits) -> int:
            rows.append(logits)
            return [*forced, self._end][min(len(rows) - 1, len(forced))]

        _choosers[:] = [choose]
        if isinstance(prompt, str):
            self.say(prompt, len(forced) + 1, len, rewind=rewind)
        else:
            _call("GenieDialog_setMaxNumTokens", self._handle, len(forced) + 1)
            given, callback = (_UINT * len(prompt))(*prompt), _OnTokens(lambda *ignored: None)
            code = _REWIND if rewind else _WHOLE
            _call("GenieDialog_tokenQuery", self._handle, given, len(prompt), code, callback, None)
        if len(rows) <= len(forced):
            raise RuntimeError(f"Genie stopped after {len(rows)} of {len(forced) + 1} tokens.")
        return np.stack(rows[: len(forced) + 1])
