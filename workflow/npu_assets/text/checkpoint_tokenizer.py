"""The tokenizer that `transformers` 5 builds from a checkpoint's files.

tokenizer.json is only its start. The tokenizer's class may replace the steps around the vocabulary,
three other files may add tokens, and what a training run left behind is switched off at each call.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from npu_assets.base import files
from npu_assets.models.wrapped_decoders import IMAGE_INPUT
from npu_assets.text.vocabulary import get_special_tokens, get_token_text, load_saved_tokenizer

AS_SAVED = "PreTrainedTokenizerFast"
"""The class that takes tokenizer.json's steps as they are."""

_CLASS_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>"),
    "Qwen3_5Tokenizer": dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>"),
    "LlamaTokenizer": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "CodeLlamaTokenizer": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "GemmaTokenizer": {
        f"{role}_token": f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")
    },
}
"""The classes that build their own steps, and the special tokens that each has by default."""
_IMPOSED_CLASSES = {
    "qwen2": "Qwen2Tokenizer",
    "qwen3_5_text": "Qwen3_5Tokenizer",
    "granite": AS_SAVED,
    "granitemoehybrid": AS_SAVED,
    "mistral": AS_SAVED,
    "phi3": AS_SAVED,
    "smolvlm": AS_SAVED,
}
"""For these model types, `AutoTokenizer` disregards the class that the checkpoint declares."""
_DEFAULT_CLASSES = {
    "qwen2_5_vl": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "qwen3_vl": "Qwen2Tokenizer",
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
}
# Qwen3.5 keeps combining marks, such as the vowels of Hindi and Thai, within their words.
_QWEN_WORDS = {
    "Qwen2Tokenizer": (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
    "Qwen3_5Tokenizer": (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
        r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SPACE_MARK = "▁"


@dataclass(frozen=True)
class CheckpointTokenizer:
    """This holds a checkpoint's complete tokenizer, and the settings that go with it."""

    tokenizer: Tokenizer
    class_name: str
    """The class of `transformers` that loads it, by which GenAI too chooses how to split text."""
    settings: dict[str, Any]
    """tokenizer_config.json, with each named special token as a key of its own."""
    beyond_embedding: list[str]
    """Tokens that the files name and the model has no row for. They are left out."""


def _read_optional(path: Path) -> dict[str, Any]:
    return files.read_json(path) if path.is_file() else {}


def _choose_class(tokenizer: Tokenizer, settings: Mapping[str, Any], model_type: str) -> str:
    if model_type in _IMPOSED_CLASSES:
        return _IMPOSED_CLASSES[model_type]
    declared = settings.get("tokenizer_class") or _DEFAULT_CLASSES.get(model_type, AS_SAVED)
    name = str(declared).removesuffix("Fast")
    if name == "LlamaTokenizer" and "ByteLevel" in f"{tokenizer.pre_tokenizer}{tokenizer.decoder}":
        return AS_SAVED
    return name if name in _CLASS_TOKENS else str(declared)


def _use_byte_level_steps(tokenizer: Tokenizer, name: str, settings: Mapping[str, Any]) -> None:
    prefix_space = bool(settings.get("add_prefix_space"))
    tokenizer.decoder = decoders.ByteLevel()
    if name == "GPT2Tokenizer":
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
        return
    words = pre_tokenizers.Split(Regex(_QWEN_WORDS[name]), behavior="isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=False)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])


def _use_sentencepiece_steps(tokenizer: Tokenizer, name: str, settings: Mapping[str, Any]) -> None:
    steps = [decoders.Replace(_SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    if name == "GemmaTokenizer":
        tokenizer.normalizer = normalizers.Replace(" ", _SPACE_MARK)
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", behavior="merged_with_previous")
    else:
        scheme = "never"
        if settings.get("add_prefix_space") is not False:
            scheme = "always" if name == "LlamaTokenizer" and settings.get("legacy") else "first"
            steps.append(decoders.Strip(" ", left=1))
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE_MARK, scheme, split=False)
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.model.byte_fallback = True


def _read_settings(checkpoint: Path) -> dict[str, Any]:
    """Gather the special tokens: a list of those without a name, and a mapping of extra names."""
    sources = [files.read_json(checkpoint / "tokenizer_config.json")]
    if "added_tokens_decoder" not in sources[0]:  # the older layout, in which this file wins
        sources.append(_read_optional(checkpoint / "special_tokens_map.json"))
    settings: dict[str, Any] = {}
    named: dict[str, Any] = {}
    listed: list[Any] = []
    for source in sources:
        settings |= source
        extra = source.get("extra_special_tokens") or []
        if isinstance(extra, dict):
            named |= extra
        else:
            listed += extra
        listed = listed or list(source.get("additional_special_tokens") or [])
    return settings | named | {"extra_special_tokens": named, "additional_special_tokens": listed}


def _as_added_token(token: str | Mapping[str, Any], **flags: bool) -> AddedToken:
    if not isinstance(token, str):
        flags = {flag: token[flag] for flag in _FLAGS if flag in token} | flags
    return AddedToken(get_token_text(token), **flags)


def _list_tokens_to_add(
    checkpoint: Path, tokenizer: Tokenizer, settings: Mapping[str, Any]
) -> Iterator[AddedToken]:
    """They come in the order that decides their ids: each new one takes the next that is free."""
    named = [settings[name] for name in get_special_tokens(settings)]
    special = [*named, *settings["additional_special_tokens"]]
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    if "added_tokens_decoder" in settings:
        numbered = {int(n): _as_added_token(t) for n, t in settings["added_tokens_decoder"].items()}
    else:
        contents = set(map(get_token_text, special))
        numbered = {
            int(number): AddedToken(text, special=text in contents, normalized=text not in contents)
            for text, number in _read_optional(checkpoint / "added_tokens.json").items()
            if text not in known
        }
    yield from (numbered[number] for number in sorted(numbered))
    known |= {token.content for token in numbered.values()}
    for token in special:
        if get_token_text(token) not in known:
            yield _as_added_token(token, special=True)


def read_tokenizer(checkpoint: Path, config: Mapping[str, Any]) -> CheckpointTokenizer:
    """Build the tokenizer as `AutoTokenizer` does. `config` is the checkpoint's config.json."""
    tokenizer, settings = load_saved_tokenizer(checkpoint), _read_settings(checkpoint)
    if tokenizer.padding:
        settings.setdefault("pad_token", tokenizer.padding["pad_token"])
    tokenizer.no_padding()
    tokenizer.no_truncation()
    # `config` is only the decoder's part of a vision-language model, whose own type decides.
    whole = files.read_json(checkpoint / "config.json") if IMAGE_INPUT in config else config
    name = _choose_class(tokenizer, settings, str(whole.get("model_type")))
    if name in ("GPT2Tokenizer", *_QWEN_WORDS):
        _use_byte_level_steps(tokenizer, name, settings)
    elif name in _CLASS_TOKENS:
        _use_sentencepiece_steps(tokenizer, name, settings)
    if name in _CLASS_TOKENS:
        tokenizer.model.ignore_merges = False
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    defaults = _CLASS_TOKENS.get(name, {})
    settings |= {role: token for role, token in defaults.items() if role not in settings}
    beyond_embedding = []
    size = tokenizer.get_vocab_size()
    for token in list(_list_tokens_to_add(checkpoint, tokenizer, settings)):
        if tokenizer.token_to_id(token.content) is None:
            if size >= int(config["vocab_size"]):
                beyond_embedding.append(token.content)
                continue
            size += 1
        tokenizer.add_tokens([token])
    if name == "Qwen3_5Tokenizer":  # GenAI refuses that name, and the steps are now in place
        name = AS_SAVED
    return CheckpointTokenizer(tokenizer, name, settings, beyond_embedding)
