"""The tokenizer step: the files that GenAI's tokenizer reads, and the special token ids."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.genai.template_rewriting import plain_template, rewritten
from npu_assets.genai.text_fidelity import prompt_differences, template_differences
from npu_assets.genai.token_ids import FILES, IDS, TokenIds
from npu_assets.genai.tokenizer import ORIGINAL, Tokenizer
from npu_assets.llm.chat_template import conversations, render
from npu_assets.llm.model.checkpoint_config import read_config
from npu_assets.llm.vocabulary import content_of, special_tokens

_MAX_TEMPLATE_BYTES = 1 << 20


def _optional(path: Path) -> dict[str, Any]:
    return files.read_json(path) if path.is_file() else {}


def _chat_template(checkpoint: Path, settings: Mapping[str, Any]) -> str | None:
    if (path := checkpoint / "chat_template.jinja").is_file():
        return files.read_text(path, _MAX_TEMPLATE_BYTES)
    template = settings.get("chat_template")
    if isinstance(template, list):
        return {item["name"]: item["template"] for item in template}.get("default")
    return template


def _vocabulary(tokenizer: Mapping[str, Any]) -> dict[str, int]:
    vocabulary = tokenizer["model"]["vocab"]
    if isinstance(vocabulary, list):
        vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens") or ()}
    return {**vocabulary, **added}


def _token_ids(checkpoint: Path, settings: Mapping[str, Any], roles: Mapping[str, Any]) -> TokenIds:
    tokenizer = files.read_json(checkpoint / "tokenizer.json")
    vocabulary = _vocabulary(tokenizer)
    config = read_config(checkpoint)
    generation = _optional(checkpoint / "generation_config.json")

    def ids_of(role: str) -> list[int]:
        found = [vocabulary.get(content_of(source.get(role))) for source in (settings, roles)]
        for source in (generation, config):
            value = source.get(f"{role}_id")
            found += value if isinstance(value, list) else [value]
        return list(dict.fromkeys(token for token in found if token is not None))

    size, eos, bos = int(config["vocab_size"]), ids_of("eos_token"), ids_of("bos_token")
    if not eos or not all(0 <= token < size for token in eos):
        raise BuildError(
            f"The checkpoint's EOS ids are {eos}, for a vocabulary of {size}. Correct eos_token_id"
            " in its config.json and generation_config.json."
        )
    pad = [token for token in ids_of("pad_token") if 0 <= token < size]
    return TokenIds(bos=(bos or eos)[0], eos=eos, pad=(pad or eos)[0])


def _for_genai(tokenizer: Tokenizer) -> str:
    """The checkpoint's template; or other words for it, if they mend something in GenAI."""
    if not (original := tokenizer.original):
        return plain_template("".join(str(tokenizer.own.id_to_token(n)) for n in tokenizer.opening))
    tokens = special_tokens(tokenizer.settings)
    if not (before := {d.case for d in template_differences(tokenizer, original).values() if d}):
        return original
    other = rewritten(original)
    after = {d.case for d in template_differences(tokenizer, other).values() if d}
    each = conversations(original)
    means_the_same = all(render(other, c, tokens) == render(original, c, tokens) for c in each)
    return other if means_the_same and after < before else original


def _drop_space_after_markers(folder: Path) -> None:
    """GenAI puts a space after every special token if the decoder strips one from the start. Newer
    Llama tokenizers put none there, and their chats come out right once that step is gone."""
    path = folder / "tokenizer.json"
    saved, content = path.read_bytes(), files.read_json(path)
    steps = (content.get("decoder") or {}).get("decoders", [])
    kept = [step for step in steps if step.get("type") != "Strip"]
    with suppress(BuildError):  # the structure level words what cannot be read
        if kept != steps and any(prompt_differences(Tokenizer(folder))):
            content["decoder"]["decoders"] = kept
            files.write_json(path, content)
            if any(prompt_differences(Tokenizer(folder))):
                path.write_bytes(saved)


def write(*, checkpoint: Path, output: Path) -> None:
    for name in FILES[:2]:
        if not (checkpoint / name).is_file():
            raise BuildError(
                f"The checkpoint has no {name}. Add it; `AutoTokenizer.save_pretrained` writes it."
            )
    settings = files.read_json(checkpoint / "tokenizer_config.json")
    roles = _optional(checkpoint / "special_tokens_map.json") or special_tokens(settings)
    if ORIGINAL in settings:  # a bundle's files can serve as a checkpoint's
        settings["chat_template"] = settings.pop(ORIGINAL)
    try:
        if (template := _chat_template(checkpoint, settings)) is not None:
            settings["chat_template"] = TypeAdapter(str).validate_python(template)
        else:
            settings.pop("chat_template", None)  # GenAI cannot read a null here
        # transformers knows the tokens of both files, and GenAI only those of the first.
        settings |= {k: v for k, v in special_tokens(roles).items() if not settings.get(k)}
        ids = _token_ids(checkpoint, settings, roles)
    except (KeyError, TypeError, ValueError) as error:
        raise BuildError(
            f"The checkpoint's tokenizer or config files are damaged ({error!r}). Get whole copies."
        ) from error
    output.mkdir()
    files.copy(checkpoint / "tokenizer.json", output / "tokenizer.json")
    files.write_json(output / "tokenizer_config.json", settings)
    files.write_json(output / "special_tokens_map.json", roles)
    model = {"type": "decoder-pipeline", "context_length": 1, **ids.for_genai()}
    files.write_json(output / IDS, {"model": model})
    _drop_space_after_markers(output)
    tokenizer = Tokenizer(output)
    if (shipped := _for_genai(tokenizer)) != tokenizer.original:
        settings |= {"chat_template": shipped, ORIGINAL: tokenizer.original}
        files.write_json(output / "tokenizer_config.json", settings)
