"""The decoder within a vision-language checkpoint is one of the families, and takes embeddings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from npu_assets.base.errors import BuildError
from npu_assets.models.families.family import Config

IMAGE_INPUT = "image_input"
"""`read_config` adds this key for such a decoder. It has `deepstack` and `rope_axes`."""

_NO_DECODER_KEYS = ("vision_config", "architectures", "layer_types")


def _list_contiguous_axes(sections: Sequence[int]) -> list[int]:
    return [axis for axis, count in enumerate(sections) for _ in range(count)]


def _list_interleaved_axes(sections: Sequence[int]) -> list[int]:
    return [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(sum(sections))]


class _Wrapper(NamedTuple):
    family: str
    defaults: Config
    mrope_section: Sequence[int] = ()
    list_rope_axes: Callable[[Sequence[int]], list[int]] | None = None
    """With M-RoPE, this says which of time, row and column turns each pair of channels."""


_WRAPPERS = {
    "idefics3": _Wrapper("llama", {}),
    "smolvlm": _Wrapper("llama", {}),
    "qwen2_5_vl": _Wrapper(
        "qwen2", {"rope_theta": 1e6, "rms_norm_eps": 1e-5}, (16, 24, 24), _list_contiguous_axes
    ),
    "qwen3_vl": _Wrapper("qwen3", {"rope_theta": 5e5}, (24, 20, 20), _list_interleaved_axes),
}
DEEPSTACK_DEFAULT = (8, 16, 24)


def is_wrapped(config: Config) -> bool:
    """Tell whether config.json is that of a vision-language model whose tower can be built."""
    return config.get("model_type") in tuple(_WRAPPERS)


def get_rope_axes(config: Config) -> list[int] | None:
    """Return M-RoPE's axis for each pair of channels, if the decoder's config has M-RoPE."""
    axes: list[int] | None = config.get(IMAGE_INPUT, {}).get("rope_axes")
    return axes


def _separate_mrope(text: dict[str, Any], wrapper: _Wrapper) -> list[int] | None:
    """Leave plain RoPE settings in `text`, and return the axis of each pair of channels."""
    if not wrapper.list_rope_axes:
        return None
    rope = dict(text.pop("rope_scaling", None) or text.get("rope_parameters") or {})
    sections = rope.pop("mrope_section", wrapper.mrope_section)
    text["rope_parameters"] = {key: value for key, value in rope.items() if value != "mrope"}
    head_size = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
    if len(sections) != 3 or 2 * sum(sections) != head_size:
        raise ValueError(f"mrope_section {sections} does not fill half a head of {head_size}")
    return wrapper.list_rope_axes(sections)


def unwrap_decoder(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the decoder's config. Early Qwen2.5-VL checkpoints have its keys at the top."""
    wrapper = _WRAPPERS[config["model_type"]]
    try:
        given = config.get("text_config") or config
        text = {**wrapper.defaults, **{k: v for k, v in given.items() if k not in _NO_DECODER_KEYS}}
        if wrapper.family == "llama" and text.get("model_type", "llama") != "llama":
            raise ValueError(f"its text model is a {text['model_type']}, and not a llama")
        deepstack = ()
        if config["model_type"] == "qwen3_vl":
            deepstack = config["vision_config"].get("deepstack_visual_indexes", DEEPSTACK_DEFAULT)
        if len(deepstack) >= text["num_hidden_layers"]:
            raise ValueError("it has a DeepStack feature for its last layer")
        image_input = {"deepstack": len(deepstack), "rope_axes": _separate_mrope(text, wrapper)}
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise BuildError(
            f"config.json is no supported {config['model_type']} ({error}). Get the model's own."
        ) from error
    return text | {
        "model_type": wrapper.family,
        "tie_word_embeddings": any(each.get("tie_word_embeddings") for each in (config, text)),
        "quantization_config": config.get("quantization_config"),
        "quantization": config.get("quantization"),
        IMAGE_INPUT: image_input,
    }
