"""Saying what a checkpoint is that `source: local` cannot build, and what to use in its place."""

from npu_assets.models.families import FAMILIES
from npu_assets.models.families.family import Config

_FLOAT = (
    "Use the float checkpoint that it was made from: the build quantises for itself. If you tuned"
    " it with QLoRA, also name the adapter's folder as `adapter`."
)
_METHODS = {"awq": "AWQ", "gptq": "GPTQ", "fp8": "FP8", "fbgemm_fp8": "FP8"}
# Keys that change what a supported family computes, with the values at which they do not.
_INERT: dict[str, tuple[object, ...]] = {
    "attn_logit_softcapping": (None,),
    "final_logit_softcapping": (None,),
    "use_bidirectional_attention": (None, False),
    "is_causal": (None, True),
    "rope_interleaved": (None, False),
    "output_gate_type": (None, "silu", "swish"),
    "per_layer_config": (None, {}),
}
_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "enable_moe_block")


def _describe_quantization(config: Config) -> str | None:
    settings = config.get("quantization_config")
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method:
        return f"a checkpoint quantised with {_METHODS.get(str(method).lower(), method)}"
    if config.get("quantization"):
        return "a checkpoint quantised with MLX"
    return "a quantised checkpoint (quantization_config)" if settings else None


def _describe_experts(config: Config) -> str | None:
    text_config = config.get("text_config")
    settings = text_config if isinstance(text_config, dict) else config
    key = next(filter(settings.get, _EXPERT_KEYS), None)
    return f"a mixture of experts ({key} {settings[key]})" if key else None


def _explain_other_model(config: Config) -> tuple[str, str]:
    model_type, classes = config.get("model_type"), config.get("architectures")
    named = ", ".join(map(str, classes)) if isinstance(classes, list) else "unnamed"
    what = f"{named} (model_type '{model_type}')"
    if model_type == "whisper":
        return (
            f"the speech model Whisper, {what},",
            "It is no language model, so remove `task`.",
        )
    if model_type in ("gemma4", "gemma4_text"):
        return (
            "Gemma 4",
            "Its layers share keys and values, and each has its own embedding. Use Gemma 3.",
        )
    if "vision_config" in config:
        return (
            f"the vision-language model {what}",
            "Use SmolVLM, Idefics3, Qwen2.5-VL or Qwen3-VL. Of Gemma 3 and Qwen3.5, the text model"
            " is taken.",
        )
    if named.endswith(("ForMaskedLM", "ForPreTraining")):
        return (
            f"the pretrained encoder {what}, which has no task yet,",
            "Name a fine-tuned model, or set `task: embedding` for the mean of its token states.",
        )
    if isinstance(classes, list) and not named.endswith(("ForCausalLM", "LMHeadModel")):
        return (
            f"the task of {what}",
            "Export it to ONNX yourself, and build that with `source: onnx`.",
        )
    return f"the architecture {what}", f"Use one of these types: {', '.join(FAMILIES)}."


def explain_refusal(config: Config) -> tuple[str, str] | None:
    """Return what is not supported and the fix, or `None` if the checkpoint can be built."""
    if what := _describe_quantization(config):
        return what, _FLOAT
    if what := _describe_experts(config):
        return what, "A static graph would run every expert for every token. Use a dense model."
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None or config.get("architectures") not in (None, [family.model_class]):
        return _explain_other_model(config)
    for key, inert in _INERT.items():
        if config.get(key) not in inert:
            return f"{key} {config[key]}", "Use a checkpoint without it."
    layer_types = config.get("layer_types")
    for layer_type in layer_types if isinstance(layer_types, list) else ():
        if layer_type not in family.layer_types:
            return f"layer_types '{layer_type}'", f"Only {', '.join(family.layer_types)} are."
    return None
