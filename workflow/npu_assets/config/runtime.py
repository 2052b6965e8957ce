"""`runtime:` settings: how a bundle runs on the device. None of them affects compilation."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, PositiveFloat, PositiveInt

from npu_assets.config.chips import Chip
from npu_assets.config.fields import AnyCase, Settings, fault_at

PerformanceMode = Literal[
    "default",
    "burst",
    "sustained_high_performance",
    "high_performance",
    "balanced",
    "low_balanced",
    "high_power_saver",
    "power_saver",
    "low_power_saver",
    "extreme_power_saver",
]
Priority = Literal[
    "low", "normal_low", "normal", "normal_high", "high", "high_plus", "critical", "critical_plus"
]
LogLevel = Literal["verbose", "info", "warning", "error", "fatal"]

LOW_MEMORY_NEEDS_UNSHARED = (
    "runtime.low_memory would free weights that the token graphs share with the prompt graphs."
    " Remove it, since shared weights are in memory once already, or set `weight_sharing: false`."
)
_ALWAYS_CACHED = "ONNX Runtime dropped it, and a bundle holds compiled binaries already. Remove it."
_COMPILED_IN = "It is fixed when the model is compiled, and follows from the entry's `chip`."
# Names that guides and forums pass on. The provider would ignore each without a word.
_TRUE_SETTING = {
    "enable_htp_weight_sharing": "ONNX Runtime dropped it. Set `weight_sharing` on the entry.",
    "qnn_context_cache_enable": f"{_ALWAYS_CACHED} Its successor is `ep.context_enable`.",
    "qnn_context_cache_path": f"{_ALWAYS_CACHED} Its successor is `ep.context_file_path`.",
    "htp_precision": "The provider has no such option. Set `precision` on the entry.",
    "qnn_log_level": "The provider has no such option. Set `runtime.log_level`.",
    "log_severity_level": "Set `runtime.log_level`.",
    "backend_path": "A path would tie the bundle to one system. Set `runtime.backend_type`.",
    "reset_session_idx": "Set `runtime.low_memory`, which works the indices out.",
    "soc_model": _COMPILED_IN,
    "htp_arch": _COMPILED_IN,
    "vtcm_mb": _COMPILED_IN,
}


class DeviceFilter(Settings):
    """These settings limit which hardware GenAI offers to the QNN provider."""

    hardware_device_type: Annotated[Literal["npu"], AnyCase] = "npu"
    """The kind of hardware."""
    hardware_device_id: int | None = Field(default=None, ge=0, lt=1 << 32)
    """The id of one device."""
    hardware_vendor_id: int | None = Field(default=None, ge=0, lt=1 << 32)
    """The id of one vendor."""


class Sampling(Settings):
    """These settings say how a language model chooses tokens, under GenAI and Genie.

    Any of them but `random_seed` sets all of the checkpoint's own aside. `temperature`, `top_k` or
    `top_p` turns sampling on. Checks always decode greedily, with no penalty.
    """

    do_sample: bool | None = None
    """`false` always takes the likeliest token, whatever the checkpoint asks for."""
    temperature: PositiveFloat | None = None
    """The divisor of the logits. Lower values make the likeliest tokens likelier."""
    top_k: PositiveInt | None = None
    """Draw from this many of the likeliest tokens. With sampling on, the default is 50."""
    top_p: float | None = Field(default=None, gt=0, le=1)
    """Draw from the likeliest tokens whose probabilities add up to this."""
    repetition_penalty: PositiveFloat | None = None
    """Values over 1 make tokens that have already appeared less likely."""
    random_seed: int | None = Field(default=None, ge=0, lt=1 << 31)
    """The seed of the draws."""

    @classmethod
    def advice_for(cls, key: str) -> str:
        """Say who sets `max_length`, or else suggest a known key."""
        if key == "max_length":
            return "The application sets it, with GenAI's search options."
        return super().advice_for(key)

    @property
    def is_random(self) -> bool:
        """Whether tokens are drawn at random, and not chosen greedily."""
        if self.do_sample is not None:
            return self.do_sample
        return bool(self.temperature or self.top_k or self.top_p)


class Runtime(Settings):
    """These settings say how a bundle runs on the device. Changing one compiles nothing again.

    A language model's go into `genai_config.json`. Genie takes only `sampling`,
    `htp_performance_mode`, `rpc_control_latency` and `device_id`. An ONNX model's go to its example
    programs and to devices.

    The QNN provider ignores unknown options in silence, so every key and value is checked when the
    config is read. A name that does not work, such as `htp_precision`, `backend_path` or
    `enable_htp_weight_sharing`, gets an error that names the true setting.

    The allocator, the I/O limit and the device filter need a real NPU. The emulator leaves them
    out, so only a device tests them.
    """

    backend_type: Annotated[Literal["htp"], AnyCase] = "htp"
    """The QNN backend. Context binaries are compiled for the NPU, and load on no other."""
    htp_performance_mode: Annotated[PerformanceMode, AnyCase] = "burst"
    """The NPU's clock and power profile. Chips that run neither Android nor Windows default to
    `sustained_high_performance`.

    `burst` also asks for RPC polling. FastRPC 1.0.6, which Linux boards ship, rejects that and
    drops the whole power setting, and Arduino reports runs over four times slower on a QCS8275. The
    sustained mode votes for the same voltages without polling.
    """
    qnn_context_priority: Annotated[Priority, AnyCase] | None = None
    """How this model ranks when several share the NPU. The provider's default is `normal`."""
    rpc_control_latency: int | None = Field(default=None, ge=0, lt=1 << 32)
    """Microseconds that the CPU may take to wake for the NPU."""
    device_id: int | None = Field(default=None, ge=0, le=15)
    """Which NPU to use, on a chip that has several. The provider's default is 0."""
    enable_htp_shared_memory_allocator: bool = False
    """Keep tensors in memory that the CPU and the NPU share, which spares copies.

    It allows a language model only one turn: GenAI refuses a second append, so each turn needs a
    new generator and the whole conversation.
    """
    htp_reused_io_limit_mb: int | None = Field(default=None, ge=1, lt=1 << 32)
    """The MB of I/O buffers that each binary uses at once.

    When QNN places a binary on the NPU, it assumes that the inputs and outputs of all its graphs
    are in use together. With several contexts that sum can be too large, and loading fails with
    error 1002. This setting replaces the assumption, and the values of all binaries add up.
    onnxruntime-qnn 2.7 knows it, 2.4 ignores it, and Genie does not take it.
    """
    device_filtering_options: DeviceFilter | None = None
    """For a language model: offer the provider only the NPU, or only one with these ids."""
    log_level: Annotated[LogLevel, AnyCase] | None = None
    """For a language model: the least severe message that ONNX Runtime and QNN print."""
    sampling: Sampling = Sampling()
    """A language model's default way of choosing tokens. Without it, the checkpoint's
    `generation_config.json` decides."""
    low_memory: bool = False
    """Release a language model's prompt graphs while it generates, so that one copy of the weights
    stays in memory.

    GenAI loads them again for each later turn, which so starts more slowly. The peak is no lower,
    because GenAI loads every stage at the start. It needs `weight_sharing: false`, and sharing is
    the better saving where the chip has it. In GenAI 0.18 a second generator on the same model then
    crashes, so load the model again for it.
    """

    @classmethod
    def advice_for(cls, key: str) -> str:
        """Point from a misplaced or obsolete key to the setting that does its job."""
        if key in Sampling.model_fields:
            return "It belongs under `runtime.sampling`."
        return _TRUE_SETTING.get(key) or super().advice_for(key)

    def for_chip(self, chip: Chip) -> Self:
        """Return these settings with the default performance mode that suits the chip.

        `burst` also asks for RPC polling. The FastRPC of older Linux images rejects that, and the
        whole power setting is then dropped. The sustained mode votes for the same voltages.
        """
        if "htp_performance_mode" in self.model_fields_set or not chip.may_run_linux:
            return self
        return self.model_copy(update={"htp_performance_mode": "sustained_high_performance"})

    def refuse_genai_settings(self) -> None:
        """Refuse GenAI's settings on an entry that it does not run, where they would do nothing."""
        for key in ("device_filtering_options", "log_level", "sampling", "low_memory"):
            if getattr(self, key) != type(self).model_fields[key].default:
                raise fault_at(("runtime", key), f"`{key}` is for language models. Remove it.")

    def provider_options(self) -> dict[str, str]:
        """Return the QNN provider's own options, as the strings that it takes."""
        options = {
            "backend_type": self.backend_type,
            "htp_performance_mode": self.htp_performance_mode,
            "qnn_context_priority": self.qnn_context_priority,
            "rpc_control_latency": self.rpc_control_latency,
            "device_id": self.device_id,
            "htp_reused_io_limit_mb": self.htp_reused_io_limit_mb,
        }
        if self.enable_htp_shared_memory_allocator:
            options["enable_htp_shared_memory_allocator"] = 1
        return {key: str(value) for key, value in options.items() if value is not None}

    @property
    def log_severity_level(self) -> int | None:
        """The `log_level` as ONNX Runtime's number, if it is set."""
        return get_args(LogLevel).index(self.log_level) if self.log_level else None
