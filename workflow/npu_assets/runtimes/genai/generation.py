"""Running a twin or a bundle in ONNX Runtime GenAI, a step at a time."""

import platform
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime_genai as og
import onnxruntime_qnn
from numpy.typing import NDArray

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.qnn.metadata import read_metadata
from npu_assets.qnn.provider import PROVIDER
from npu_assets.qnn.tensor_names import LOGITS
from npu_assets.runtimes.genai.genai_config import CONFIG
from npu_assets.runtimes.genai.stages import GENAI_LOGITS, LAST_ROW, LOGITS_ENCODING

Logits = NDArray[np.float32]
SHARED_MEMORY = "enable_htp_shared_memory_allocator"


@cache
def _register_provider() -> None:
    og.register_execution_provider_library(PROVIDER, onnxruntime_qnn.get_library_path())


def _prepare_provider(folder: Path, binaries: Sequence[Path]) -> None:
    described = (read_metadata(binary.with_suffix(".json")) for binary in binaries)
    if platform.machine() == "x86_64" and any(metadata.shares_weights for metadata in described):
        raise BuildError(
            f"{folder} shares weights between graphs, which the x86 emulator cannot load. Use its"
            " twin (twins/<name>), or build it with `weight_sharing: false`."
        )
    _register_provider()


class Model:
    """A model is a twin or a bundle loaded in GenAI. On x86, a bundle runs on the emulator."""

    def __init__(self, folder: Path) -> None:
        if not (folder / CONFIG).is_file():
            raise BuildError(f"{folder} has no {CONFIG}. Name a twin or a language model's bundle.")
        self.folder = folder
        try:
            config = files.read_json(folder / CONFIG)["model"]
            sliding = config["decoder"]["sliding_window"]
            self.window: int = sliding["window_size"]
            self.pads: bool = sliding.get("slide_inputs", True)
            """Whether it is of the first format, which GenAI pads and which holds a token fewer."""
            slots = sliding["cache_slack"] + self.window if self.pads else None
            self.capacity: int = slots or config["context_length"]
            self.eos: list[int] = config["eos_token_id"]
            self.vocab_size: int = config["vocab_size"]
            stages = config["decoder"]["pipeline"][0].values()
            self._releases = any("reset_session_idx" in stage for stage in stages)
        except (LookupError, TypeError, AttributeError) as error:
            raise BuildError(f"{folder / CONFIG} was not written by npu-assets.") from error
        binaries = sorted(folder.glob("*.bin"))
        if binaries:
            _prepare_provider(folder, binaries)
        self._emulated = bool(binaries) and platform.machine() == "x86_64"
        options = config["decoder"]["session_options"].get("provider_options", ())
        shares = any(given.get("QNN", {}).get(SHARED_MEMORY) == "1" for given in options)
        self.has_one_turn = shares and not self._emulated
        self._model, self._used = self._load(), False

    def _load(self) -> og.Model:
        try:
            config = og.Config(str(self.folder))
            if self._emulated:  # these settings need a real NPU
                config.set_provider_option("QNN", SHARED_MEMORY, "0")
                config.set_provider_option("QNN", "htp_reused_io_limit_mb", "0")
                config.clear_decoder_provider_options_hardware_device_type("QNN")
                config.clear_decoder_provider_options_hardware_device_id("QNN")
                config.clear_decoder_provider_options_hardware_vendor_id("QNN")
            return og.Model(config)
        except RuntimeError as error:
            raise BuildError(f"ONNX Runtime GenAI cannot load {self.folder}: {error}") from error

    def start(self, *, greedy: bool = True) -> "Session":
        """Start a conversation. Unless it is `greedy`, it samples as the folder's config says."""
        if self._releases and self._used:  # a new generator crashes on a released stage
            self._model = self._load()
        self._used = True
        params = og.GeneratorParams(self._model)
        if greedy:
            params.set_search_options(do_sample=False, repetition_penalty=1.0)
        return Session(self, og.Generator(self._model, params))


class Session:
    """One conversation. `tokens` is what the model has been given or has chosen, but for EOS."""

    def __init__(self, model: Model, generator: og.Generator) -> None:
        self._model, self._generator = model, generator
        self.tokens: list[int] = []
        self._is_behind = False
        """GenAI runs a chosen token only when it needs the logits, and an append skips that."""

    def append(self, tokens: Sequence[int]) -> None:
        """Feed `tokens` through the prompt graphs."""
        if self._is_behind:
            self.logits()
        self._generator.append_tokens(np.array(tokens, np.int32))
        self.tokens += tokens

    def logits(self) -> Logits:
        """Return the logits of the next token."""
        self._is_behind = False
        return np.array(self._generator.get_logits(), np.float32).reshape(-1)

    def score(self, tokens: Sequence[int]) -> Logits:
        """Append `tokens`, and return the logits that follow each of them."""
        rows = []
        for start in range(0, len(tokens), self._model.window):
            window = tokens[start : start + self._model.window]
            self.append(window)
            rows.append(self._last_rows(len(window)))
        return np.concatenate(rows)

    def _last_rows(self, count: int) -> Logits:
        output = self._generator.get_output
        if self._model.pads or count == 1:
            return np.array(output(GENAI_LOGITS)[0, :count])
        end, (scale, zero_point) = output(LAST_ROW)[0] + 1, output(LOGITS_ENCODING)
        return np.asarray((output(LOGITS)[0, end - count : end] - zero_point) * scale, np.float32)

    def _choose(self) -> int | None:
        self._generator.generate_next_token()
        token = int(self._generator.get_next_tokens()[0])
        self._is_behind = token not in self._model.eos
        if not self._is_behind:
            return None  # an EOS never enters the cache
        self.tokens.append(token)
        return self.tokens[-1]

    def force(self, token: int) -> None:
        """Have the model choose `token`, which then goes through the token graphs."""
        certain = np.zeros((1, 1, self._model.vocab_size), np.float32)
        certain[..., token] = 1e6
        self._generator.set_logits(certain)
        self._choose()

    def generate(self, max_tokens: int) -> Iterator[int]:
        """Yield tokens up to an EOS or the end of the context."""
        for _ in range(min(max_tokens, self._model.capacity - len(self.tokens))):
            if (token := self._choose()) is None:
                return
            yield token
