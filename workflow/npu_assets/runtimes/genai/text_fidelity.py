"""GenAI must turn conversations into text, and text into ids, as the checkpoint means them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from npu_assets.base.errors import BuildError
from npu_assets.bundle.results import Check, judge, skip
from npu_assets.runtimes.genai.tokenizer import GenaiTokenizer
from npu_assets.text.chat_template import (
    freeze_date,
    list_basic_conversations,
    list_conversations,
    render,
)
from npu_assets.text.vocabulary import get_special_tokens

_LEVEL = "structure"
_PLAIN = ("The tide turns at 4.25 pm, and it doesn't wait.", "Yes.\n\nWhich way is north? I'M LOST")
_VARIED = (
    "def f(x):\n\treturn x**2  # two  spaces\n\n\n    pass",
    "1234567890 3.14159 -42 1,000,000 2025-01-01",
    " space before, and after ",
    "line one\r\nline two",
    "Où est la gare ? Größe, señor, Ærø, Łódź.",
    "Где вокзал? Πού είναι; أين المحطة؟ स्टेशन कहाँ है?",
    "東京駅はどこですか。车站在哪里 역은 어디입니까?",
    "Fine 🙂👍🏽 ∑ → € https://example.org/a_b?c=1",
    "Cafe\u0301 \u212b \ufb01",
    "ภาษาไทยน้ำ สวัสดีครับ हिन्दी में क़लम مَرْحَبًا",
    "a\u00a0b\u200bc\u3000d",
)
_MOST_ADDED_TOKENS, _SHOWN = 32, 40
_REMEDIES = {
    "template_rendering": "Put a simpler template in the checkpoint's chat_template.jinja.",
    "token_ids": (
        "GenAI skips `add_prefix_space` and most normalisers, and programs make up only for Unicode"
        " normal forms. To accept its ids, take the others out of the checkpoint's tokenizer files."
    ),
}


class Difference(NamedTuple):
    """A difference is one case in which GenAI departs from `transformers`."""

    case: str
    is_basic: bool
    """Whether every application would meet it."""
    example: str


def _show_divergence(
    ours: Sequence[object], theirs: Sequence[object], shown: int
) -> tuple[str, str]:
    """Show both sequences from just before their first difference."""
    pairs = zip(ours, theirs, strict=False)
    at = max(0, sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)) - shown // 4)
    return repr(ours[at : at + shown]), repr(theirs[at : at + shown])


def find_template_differences(
    tokenizer: GenaiTokenizer, template: str
) -> dict[str, Difference | None]:
    """Compare GenAI's rendering of `template` with Jinja's of the original, chat by chat."""
    tokens, original = get_special_tokens(tokenizer.settings), tokenizer.original
    basic = {said.title for said in list_basic_conversations()}
    found: dict[str, Difference | None] = {}
    for said in list_conversations(original):
        if (wanted := render(original, said, tokens)) is None:
            continue
        try:
            got = tokenizer.apply(freeze_date(template), said)
            example = "GenAI gives {}, and Jinja {}.".format(*_show_divergence(got, wanted, _SHOWN))
        except BuildError as error:
            got, example = None, str(error)
        difference = Difference(said.title, said.title in basic, f"With {said.title}: {example}")
        found[said.title] = None if got == wanted else difference
    return found


def _compare_ids(
    tokenizer: GenaiTokenizer, texts: Iterable[str], basic: bool
) -> list[Difference | None]:
    found: list[Difference | None] = []
    for text in texts:
        got = tokenizer.encode_in_genai(text)
        wanted = tokenizer.encode(text)
        ids = "GenAI gives the ids {}, and tokenizer.json {}.".format(
            *_show_divergence(got, wanted, 8)
        )
        found.append(None if got == wanted else Difference(text, basic, f"For {text!a:.90}: {ids}"))
    return found


def find_prompt_differences(tokenizer: GenaiTokenizer) -> list[Difference | None]:
    """Compare the ids of everyday chats, whose markers can change how nearby text is split."""
    tokens = get_special_tokens(tokenizer.settings)
    texts = (render(tokenizer.original, said, tokens) for said in list_basic_conversations())
    return _compare_ids(tokenizer, filter(None, texts), basic=False)


def _find_id_differences(tokenizer: GenaiTokenizer) -> list[Difference | None]:
    added = [token.content for token in tokenizer.own.get_added_tokens_decoder().values()]
    half = _MOST_ADDED_TOKENS // 2
    marked = (f"{t}\nHi {t} there{t}you" for t in dict.fromkeys(added[:half] + added[-half:]))
    prompts = find_prompt_differences(tokenizer)
    plain = _compare_ids(tokenizer, _PLAIN, basic=not prompts or any(prompts))
    return [*prompts, *plain, *_compare_ids(tokenizer, (*_VARIED, *marked), basic=False)]


def _judge_differences(
    name: str, cases: list[Difference | None], success: str, strict: bool
) -> Check:
    """Only what every application would meet stops a build. The rest is a warning."""
    found = sorted(filter(None, cases), key=lambda difference: not difference.is_basic)
    metrics = {"cases": len(cases), "differences": [difference.example for difference in found]}
    if not found:
        return judge(name, _LEVEL, [], success.format(len(cases)), metrics=metrics)
    detail = f"{len(found)} of {len(cases)} cases differ. {found[0].example}"
    if strict and found[0].is_basic:
        return judge(name, _LEVEL, [detail, _REMEDIES[name]], "", metrics=metrics)
    return Check(name=name, level=_LEVEL, status="warning", detail=detail, metrics=metrics)


def check_fidelity(tokenizer: GenaiTokenizer, *, strict: bool) -> Iterator[Check]:
    """Check GenAI's rendered chats and token ids. Unless `strict`, a difference only warns."""
    if rendered := tokenizer.template and find_template_differences(tokenizer, tokenizer.template):
        success = (
            "GenAI renders {} conversations exactly as Jinja renders the checkpoint's template."
        )
        yield _judge_differences("template_rendering", list(rendered.values()), success, strict)
    elif tokenizer.template:
        yield skip("template_rendering", _LEVEL, "Jinja renders none of the conversations.")
    try:
        success = "GenAI gives the ids of the checkpoint's own tokenizer for {} varied texts."
        yield _judge_differences("token_ids", _find_id_differences(tokenizer), success, strict)
    except BuildError as error:
        yield skip("token_ids", _LEVEL, str(error))
