"""Filters and methods of strings that GenAI lacks, in stock GenAI against Jinja."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from npu_assets.base.errors import BuildError
from npu_assets.base.files import read_json, write_json
from npu_assets.runtimes.genai.structure import _check_chat_template
from npu_assets.runtimes.genai.tokenizer import GenaiTokenizer
from npu_assets.runtimes.genie.prompts import Prompts
from npu_assets.text.chat_template import Conversation, render
from support.tokenizers import write_bundle_tokenizer
from support.toys import CHAT_TEMPLATE, write_tokenizer

EXPRESSIONS = [
    *(f"text | {name}" for name in ("upper", "lower", "capitalize", "title")),
    *(f"text.{name}()" for name in ("upper", "lower", "capitalize", "title")),
    "[text, 5] | map('upper') | join('+')",
    "text.strip().replace('a', 'b').upper() | replace('B', 7)",
    "text.replace('a', 'é', 1).removeprefix('é').removesuffix('.')",
    "'/'.join(text.lower().split('a', 1))",
]


def ship(folder, template):
    write_tokenizer(folder, 384)
    write_json(folder / "config.json", {"vocab_size": 384})
    path = folder / "tokenizer_config.json"
    write_json(path, read_json(path) | {"chat_template": template})
    write_bundle_tokenizer(checkpoint=folder, output=folder / "out")
    return GenaiTokenizer(folder / "out")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    lines = "".join(f"{{{{ {expression} }}}}\n" for expression in EXPRESSIONS)
    return ship(tmp_path_factory.mktemp("case"), "{% set text = messages[-1].content %}" + lines)


@settings(max_examples=12)
@given(st.text("aaB .'-(|;1éßǆİΣΣʰ東𐐨\u0301\u3000", min_size=6, max_size=16))
@example("ΔΣ ΔΣ'Δ ΔΣ. ΣΔ ǆ o'neil-ΣΔΣ")
def test_each_gives_what_python_gives(tokenizer, text):
    said = Conversation("", [{"role": "user", "content": text}])
    wanted = render(tokenizer.original, said, {})
    assert tokenizer.apply(tokenizer.template, said).split("\n") == wanted.split("\n")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (" | upper | wordwrap(9)", "the filter `wordwrap` "),
        (".upper().zfill(9)", "method `zfill` "),
    ],
)
def test_what_has_no_exact_form_is_refused_by_its_name(tmp_path, change, named):
    template = CHAT_TEMPLATE.replace("['content']", f"['content']{change}")
    with pytest.raises(BuildError, match=f"it lacks [a-z ]*{named}"):
        ship(tmp_path, template).require_genai_rendering()


def test_a_template_that_changes_the_text_drops_no_messages(tmp_path):
    tokenizer = ship(tmp_path, CHAT_TEMPLATE.replace("['content']", "['content'][:7] | title"))
    assert _check_chat_template(tokenizer, [1]).status == "passed"
    assert "would not stop" in _check_chat_template(tokenizer, [0]).detail
    around = "<|bos|><|start|>user\n", "\n<|start|>user\n", "<|eos|>\n<|start|>assistant\n"
    assert Prompts(tokenizer.folder, [1]).format() == around
