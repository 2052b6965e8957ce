"""The tokenizer step: a checkpoint's tokenizer files, special token ids and sampling."""

import json
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.models.checkpoint_config import read_config
from npu_assets.models.wrapped_decoders import IMAGE_INPUT
from npu_assets.text.chat_template import Conversation, list_conversations, render
from npu_assets.text.checkpoint_template import read_processor_template, read_template
from npu_assets.text.checkpoint_tokenizer import CheckpointTokenizer, read_tokenizer
from npu_assets.text.generation_defaults import (
    choose_eos,
    parse_id_list,
    read_generation_config,
    read_sampling,
)
from npu_assets.text.token_ids import FILES, TokenIds, write_defaults
from npu_assets.text.tokenizer import ORIGINAL
from npu_assets.text.vocabulary import (
    NORMALIZATION,
    ROLES,
    find_unicode_form,
    find_wrapping_ids,
    get_special_tokens,
    get_token_text,
)

_TAG_WORDS = re.compile("tool|call|function|think|thought|reason", re.IGNORECASE)


def _choose_token_ids(checkpoint: Path, source: CheckpointTokenizer, template: str) -> TokenIds:
    config, tokens = read_config(checkpoint), get_special_tokens(source.settings)
    size = int(config["vocab_size"])
    eos = choose_eos(checkpoint, source.tokenizer, template, tokens)
    if not eos or not all(0 <= token < size for token in eos):
        raise BuildError(
            f"The checkpoint's EOS ids are {eos}, for a vocabulary of {size}. Correct eos_token_id"
            " in its config.json and generation_config.json."
        )

    def first_id(role: str) -> int:
        found = parse_id_list(source.tokenizer.token_to_id(tokens.get(role, "")))
        for settings in (read_generation_config(checkpoint), config):
            found += parse_id_list(settings.get(f"{role}_id"))
        return next((token for token in found if 0 <= token < size), eos[0])

    return TokenIds(bos=first_id("bos_token"), eos=eos, pad=first_id("pad_token"))


def _require_embeddings(source: CheckpointTokenizer, template: str) -> None:
    """A marker that the model has no row for would be spelled out, with no error."""
    tokens = get_special_tokens(source.settings)
    texts = [render(template, said, tokens) or "" for said in list_conversations("")]
    for token in source.beyond_embedding:
        if any(token in text for text in texts):
            raise BuildError(
                f"The chat template writes the token {token!r}, whose id is past the vocab_size in"
                " config.json. Use the weights that were saved after the token was added."
            )


def _show_tags(
    added: list[dict[str, Any]], eos: list[int], template: str, tokens: Mapping[str, str]
) -> None:
    """GenAI's decoder drops every special token, the tags around a tool call or reasoning too.

    So only what frames a turn stays special. The flag has no bearing on how text is encoded.
    """
    question = Conversation("", [{"role": "user", "content": "?"}], ask=False)
    frame = render(template, question, tokens) or ""
    named = {tokens[role] for role in ROLES if role in tokens}
    for token in added:
        text = token["content"]
        if token["id"] in eos:
            token["special"] = True
        elif text not in named and (text not in frame or _TAG_WORDS.search(text)):
            token["special"] = False


def _describe_normalization(content: Mapping[str, Any]) -> dict[str, Any] | None:
    form: Any = find_unicode_form(content["normalizer"])
    if not form:
        return None
    markers = (token["content"] for token in content["added_tokens"] if not token["normalized"])
    verbatim = [text for text in markers if not unicodedata.is_normalized(form, text)]
    return {"form": form, "verbatim": sorted(verbatim, key=len, reverse=True)}


def _write_tokenizer(
    source: CheckpointTokenizer, template: str, ids: TokenIds, output: Path
) -> None:
    """Write the three files so that each says what the others do, whichever a runtime reads."""
    content, tokens = json.loads(source.tokenizer.to_str()), get_special_tokens(source.settings)
    _show_tags(content["added_tokens"], ids.eos, template, tokens)
    merges = content["model"].get("merges", [])
    if " " not in "".join(map("".join, merges)):  # older readers take no pairs
        merges[:] = map(" ".join, merges)
    special = {token["content"] for token in content["added_tokens"] if token["special"]}
    listed = map(get_token_text, source.settings["additional_special_tokens"])
    extra_names = source.settings["extra_special_tokens"]
    before, after = find_wrapping_ids(source.tokenizer)
    settings = source.settings | tokens
    settings |= {
        "tokenizer_class": source.class_name,
        "added_tokens_decoder": {
            str(token["id"]): {key: value for key, value in token.items() if key != "id"}
            for token in content["added_tokens"]
        },
        "additional_special_tokens": [text for text in dict.fromkeys(listed) if text in special],
        "extra_special_tokens": {name: tokens[name] for name in extra_names if name in tokens},
        "add_bos_token": bool(before),
        "add_eos_token": bool(after),
        "clean_up_tokenization_spaces": False,  # GenAI would decode a special token as a space
    }
    for key in ("chat_template", ORIGINAL, NORMALIZATION):
        settings.pop(key, None)
    if template:
        settings["chat_template"] = template
    if normalization := _describe_normalization(content):
        settings[NORMALIZATION] = normalization
    (output / "tokenizer.json").write_text(json.dumps(content, ensure_ascii=False), "utf-8")
    files.write_json(output / "tokenizer_config.json", settings)
    files.write_json(output / "special_tokens_map.json", tokens)


def write(*, checkpoint: Path, output: Path) -> None:
    """Write the tokenizer that `transformers` builds from the checkpoint, with its template."""
    for name in FILES[:2]:
        if not (checkpoint / name).is_file():
            raise BuildError(
                f"The checkpoint has no {name}. Add it; `AutoTokenizer.save_pretrained` writes it."
            )
    try:
        config = read_config(checkpoint)
        source = read_tokenizer(checkpoint, config)
        given = source.settings
        if ORIGINAL in given:  # a bundle's files can serve as a checkpoint's
            given = {"chat_template": given[ORIGINAL]}
        read = read_processor_template if IMAGE_INPUT in config else read_template
        template = read(checkpoint, given) or ""
        ids = _choose_token_ids(checkpoint, source, template)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise BuildError(
            f"The checkpoint's tokenizer or config files are damaged ({error!r}). Get whole copies."
        ) from error
    _require_embeddings(source, template)
    output.mkdir()
    _write_tokenizer(source, template, ids, output)
    write_defaults(output, ids, read_sampling(checkpoint))
