"""The bundle_tokenizer step rewords the tokenizer files where GenAI would misread them."""

from contextlib import suppress
from pathlib import Path

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.runtimes.genai.genai_config import CONFIG, name_token_ids
from npu_assets.runtimes.genai.template_rewriting import (
    make_plain_template,
    needs_prelude,
    rewrite_template,
)
from npu_assets.runtimes.genai.text_fidelity import (
    find_prompt_differences,
    find_template_differences,
)
from npu_assets.runtimes.genai.tokenizer import GenaiTokenizer
from npu_assets.text.chat_template import list_conversations, render
from npu_assets.text.token_ids import read_token_ids
from npu_assets.text.tokenizer import ORIGINAL
from npu_assets.text.vocabulary import get_special_tokens

_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _choose_template(tokenizer: GenaiTokenizer) -> str:
    """Return the checkpoint's template; or other words for it, if they mend something in GenAI."""
    if not (original := tokenizer.original):
        return make_plain_template(
            "".join(str(tokenizer.own.id_to_token(n)) for n in tokenizer.opening)
        )
    tokens, each = get_special_tokens(tokenizer.settings), list(list_conversations(original))
    wanted = [render(original, said, tokens) for said in each]
    if all(text is None for text in wanted):  # it may not even be Jinja
        return original

    def find_differing(template: str) -> set[str]:
        return {d.case for d in find_template_differences(tokenizer, template).values() if d}

    # No set of conversations meets all that a prelude mends, such as every argument of `trim`.
    is_lacking = needs_prelude(original, tokens)
    if not (is_lacking or find_differing(original)):
        return original
    other = rewrite_template(original, tokens)
    if [render(other, said, tokens) for said in each] != wanted:
        return original
    left = find_differing(other)
    return other if not left or left < find_differing(original) else original


def _drop_space_after_markers(folder: Path) -> None:
    """GenAI puts a space after every special token if the decoder strips one from the start. Newer
    Llama tokenizers put none there, and their chats come out right once that step is gone."""
    path = folder / "tokenizer.json"
    saved, content = path.read_bytes(), files.read_json(path)
    steps = (content.get("decoder") or {}).get("decoders", [])
    kept = [step for step in steps if step.get("type") != "Strip"]
    with suppress(BuildError):  # the structure level words what cannot be read
        if kept != steps and any(find_prompt_differences(GenaiTokenizer(folder))):
            content["decoder"]["decoders"] = kept
            files.write_json(path, content)
            if any(find_prompt_differences(GenaiTokenizer(folder))):
                path.write_bytes(saved)


def _spell_out_digit_splitting(folder: Path) -> None:
    """GenAI skips a `Digits` step, as SmolVLM2 has. It heeds the same rules as `Split` steps."""
    path = folder / "tokenizer.json"
    content = files.read_json(path)
    steps = (content.get("pre_tokenizer") or {}).get("pretokenizers", [])
    if [step.get("type") for step in steps] != ["Digits", "ByteLevel"]:
        return
    digits, to_bytes = steps
    if not digits["individual_digits"]:  # GenAI cannot parse the pattern for a run of digits
        return
    if to_bytes["add_prefix_space"] or not to_bytes["use_regex"]:
        return
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    steps[:] = [split | {"pattern": {"Regex": pattern}} for pattern in (r"\p{N}", _GPT2_WORDS)]
    steps.append(to_bytes | {"use_regex": False})
    files.write_json(path, content)


def adapt_for_genai(*, tokenizer: Path, source: str, output: Path) -> None:
    """Copy the tokenizer step's folder, and reword its files without changing their meaning.

    A local build's twin runs in GenAI, so there a template that GenAI cannot render is refused.
    """
    output.mkdir()
    for path in files.members(tokenizer):
        files.copy(path, output / path.name)
    # This is the least with which GenAI opens the folder as a tokenizer.
    model = {"type": "decoder-pipeline", "context_length": 1}
    model |= name_token_ids(read_token_ids(tokenizer))
    files.write_json(output / CONFIG, {"model": model, "search": {}})
    _spell_out_digit_splitting(output)
    _drop_space_after_markers(output)
    opened = GenaiTokenizer(output)
    template = _choose_template(opened)
    if template != opened.original:
        settings = opened.settings | {"chat_template": template, ORIGINAL: opened.original}
        files.write_json(output / "tokenizer_config.json", settings)
        opened = GenaiTokenizer(output)
    if source == "local":
        opened.require_genai_rendering()
