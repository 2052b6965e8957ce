"""This driver runs a bundle in Qualcomm's Genie, from the onnxruntime-qnn wheel, through ctypes.

Some faults abort the process, so use it in a process of its own.
"""

import codecs
import ctypes
import functools
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu_runner.sessions import qnn
from npu_runner.sessions.interface import Logits, Session

CONFIG = "genie_config.json"
LINEAR_ATTENTION = "linear-attention"
"""A hybrid's model needs this key. Without it, Genie zeroes the running state before every call."""

Prompt = Sequence[int] | str | NDArray[np.uint16]
"""An array holds a vision-language model's embeddings."""

_CONTEXT_FULL = 4
_COMPLETE, _REWIND = 0, 5
_ERRORS_ONLY = 1
_SAMPLER = "npu-assets"
_POINTER, _UINT = ctypes.c_void_p, ctypes.c_uint32
_OnText = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int, _POINTER)
_OnTokens = ctypes.CFUNCTYPE(None, _POINTER, _UINT, ctypes.c_int, _POINTER)
_OnLogits = ctypes.CFUNCTYPE(
    None, _UINT, ctypes.POINTER(ctypes.c_float), _UINT, ctypes.POINTER(ctypes.c_int32), _POINTER
)
_choosers: list[Callable[[Logits], int]] = []
"""Genie has one custom sampler for the whole process. It asks the function that is here."""


def _locate_library(name: str) -> Path:
    return qnn.locate_libraries() / (f"{name}.dll" if sys.platform == "win32" else f"lib{name}.so")


def is_installed() -> bool:
    """Return whether this platform's packages include the Genie library."""
    try:
        return _locate_library("Genie").is_file()
    except ImportError:
        return False


def _sample(size: int, logits: Any, count: int, tokens: Any, user: Any) -> None:
    tokens[0] = _choosers[-1](np.ctypeslib.as_array(logits, (size // 4,)).copy())


_SAMPLE_CALLBACK = _OnLogits(_sample)


@functools.cache
def _load_library() -> ctypes.CDLL:
    qnn.expose_skel_libraries()
    # Genie opens these by their bare names, which finds them only once they are loaded.
    for name in ("QnnSystem", "QnnHtp", "QnnHtpNetRunExtensions"):
        if _locate_library(name).is_file():
            ctypes.CDLL(str(_locate_library(name)))
    genie = ctypes.CDLL(str(_locate_library("Genie")))
    genie.GenieSampler_registerUserDataCallback(_SAMPLER.encode(), _SAMPLE_CALLBACK, None)
    return genie


def _call(name: str, *arguments: object) -> int:
    status = int(getattr(_load_library(), name)(*arguments))
    if status not in (0, _CONTEXT_FULL):
        raise RuntimeError(f"Genie refuses: {name} returned {status}.")
    return status


def read_config(bundle: Path, *, emulator: bool) -> dict[str, Any]:
    """Read genie_config.json. On an emulator, threads neither spin nor ask for a phone's cores."""
    config: dict[str, Any] = json.loads((bundle / CONFIG).read_bytes())
    if emulator:
        engine = config["dialog"]["engine"]
        engine["n-threads"] = 0
        engine["backend"]["QnnHtp"] |= {"poll": False, "cpu-mask": "0x0"}
    return config


def has_running_state(config: dict[str, Any]) -> bool:
    """Tell whether a config is that of a hybrid, which has convolution or recurrent state."""
    return bool(config["dialog"]["engine"]["model"].get(LINEAR_ATTENTION))


def embed_prompt(
    bundle: Path, tokens: Sequence[int], places: NDArray[np.intp], rows: NDArray[np.uint16]
) -> NDArray[np.uint16]:
    """Look up a prompt in a vision-language bundle's table, and put a tower's rows in `places`."""
    path = bundle / read_config(bundle, emulator=False)["dialog"]["embedding"]["lut-path"]
    embeddings = np.array(np.memmap(path, np.uint16, "r").reshape(-1, rows.shape[1])[list(tokens)])
    embeddings[places] = rows
    return embeddings


def parse_config(config: dict[str, Any]) -> ctypes.c_void_p:
    """Have Genie check every key of a config, and return its handle. No file is opened."""
    handle = _POINTER()
    _call("GenieDialogConfig_createFromJson", json.dumps(config).encode(), ctypes.byref(handle))
    return handle


class GenieSession(Session[Prompt, str]):
    """This session is one of Genie's dialogs. The paths in `config` start at `bundle`.

    Genie takes a prompt and replies in a single call, so a prompt waits here until its reply or
    its logits are asked for, and either ends the turn. A dialog's sampler is fixed: one that is
    `forcing` gives logits and takes forced replies, and any other generates from text.
    """

    def __init__(self, bundle: Path, config: dict[str, Any], *, forcing: bool = False) -> None:
        self._eos: int = np.ravel(config["dialog"]["context"]["eos-token"])[0].item()
        self._forcing, self._is_full = forcing, False
        self._waiting: Prompt | None = None
        self._sentence_code = _COMPLETE
        self._can_rewind = not has_running_state(config)
        if forcing:
            sampler = {"version": 1, "type": "custom", "callback-name": _SAMPLER}
            config = {"dialog": config["dialog"] | {"sampler": sampler}}
        self._handle, log = _POINTER(), _POINTER()
        parsed = parse_config(config)
        _call("GenieLog_create", None, None, _ERRORS_ONLY, ctypes.byref(log))
        _call("GenieDialogConfig_bindLogger", parsed, log)
        with chdir(bundle):
            _call("GenieDialog_create", parsed, ctypes.byref(self._handle))

    def reset(self) -> None:
        """Start a new conversation."""
        _call("GenieDialog_reset", self._handle)
        self._waiting, self._is_full = None, False

    def close(self) -> None:
        """Free the dialog."""
        _call("GenieDialog_free", self._handle)

    @property
    def is_full(self) -> bool:
        """Whether the last reply ran into the end of the context."""
        return self._is_full

    def append(self, prompt: Prompt, /, *, rewind: bool = False) -> None:
        """Give the turn's prompt, as token ids or as text in the model's chat format.

        With `rewind` it is the whole conversation, and Genie keeps the start that it already has.
        """
        if self._waiting is not None:
            raise ValueError("Genie takes one prompt for each reply.")
        if rewind and not self._can_rewind:
            raise ValueError("Genie rewinds a hybrid wrongly. Reset, and give the text again.")
        self._waiting = prompt
        self._sentence_code = _REWIND if rewind else _COMPLETE

    def _query(self, max_tokens: int, on_text: Callable[[bytes], object]) -> None:
        """Send the waiting prompt, and return once Genie has replied."""
        prompt, self._waiting = self._waiting, None
        if prompt is None:
            raise ValueError("Genie needs a new prompt for each reply.")

        def pass_on(text: bytes | None, code: int, user: object) -> None:
            on_text(text or b"")

        _call("GenieDialog_setMaxNumTokens", self._handle, max_tokens)
        if isinstance(prompt, str):
            rest = (self._sentence_code, _OnText(pass_on), None)
            status = _call("GenieDialog_query", self._handle, prompt.encode(), *rest)
        elif isinstance(prompt, np.ndarray):
            data = (prompt.tobytes(), prompt.nbytes, _COMPLETE, None, _OnText(pass_on), None)
            status = _call("GenieDialog_embeddingQuery", self._handle, *data)
        else:
            tokens = (_UINT * len(prompt))(*prompt)
            rest = (self._sentence_code, _OnTokens(lambda *ignored: None), None)
            status = _call("GenieDialog_tokenQuery", self._handle, tokens, len(prompt), *rest)
        self._is_full = status == _CONTEXT_FULL

    def _stream_bytes(self, max_tokens: int) -> Iterator[bytes]:
        pieces: SimpleQueue[bytes | None] = SimpleQueue()
        with ThreadPoolExecutor(1) as pool:
            query = pool.submit(self._query, max_tokens, pieces.put)
            query.add_done_callback(lambda _: pieces.put(None))
            yield from filter(None, iter(pieces.get, None))
        query.result()

    def generate(self, max_tokens: int) -> Iterator[str]:
        """Yield the reply's text piece by piece."""
        if self._forcing or not isinstance(self._waiting, str | np.ndarray):
            raise ValueError(
                "Genie generates only from text or rows, in a session that is not `forcing`."
            )
        return codecs.iterdecode(self._stream_bytes(max_tokens), "utf-8", "replace")

    def force_reply(self, tokens: Sequence[int]) -> Logits:
        """Return the logits after the prompt and after each of `tokens`, none of which is EOS."""
        if not self._forcing:
            raise ValueError("Genie shows its logits only in a session that is `forcing`.")
        rows: list[Logits] = []
        remaining, wanted = iter(tokens), len(tokens) + 1

        def choose(logits: Logits) -> int:
            rows.append(logits)
            return next(remaining, self._eos)

        _choosers[:] = [choose]
        self._query(wanted, lambda text: None)
        if len(rows) < wanted:
            raise RuntimeError(f"Genie stopped after {len(rows)} of {wanted} tokens.")
        return np.stack(rows[:wanted])

    def logits(self) -> Logits:
        """Return the logits after the prompt, and end the turn with an empty reply."""
        return self.force_reply([]).reshape(-1)
