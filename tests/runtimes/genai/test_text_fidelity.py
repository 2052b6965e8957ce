"""Templates and token ids in GenAI, against Jinja and the checkpoint's own tokenizer."""

import json
import string

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Tokens
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from npu_assets.base.files import read_json, write_json
from npu_assets.base.resources import PACKAGE
from npu_assets.runtimes.genai.template_rewriting import rewrite_template
from npu_assets.runtimes.genai.text_fidelity import check_fidelity
from npu_assets.runtimes.genai.tokenizer import GenaiTokenizer
from npu_assets.runtimes.genie.prompts import Prompts
from npu_assets.text.calibration_tokens import write_tokens
from npu_assets.text.chat_template import Conversation, render
from npu_assets.text.tokenizer import ORIGINAL
from support.projects import TOY
from support.tokenizers import write_bundle_tokenizer
from support.toys import CHAT_TEMPLATE, write_tokenizer, write_toy

THINKING = """\
{% if tools %}
  {% for tool in tools %}
tool: {{ tool | tojson }}
  {% endfor %}
{% endif %}
{% for message in messages %}
  {% set text = message.content.replace("/quiet", "") %}
  {% if message.role == 'assistant' and '</think>' in text and not loop.last %}
    {% set text = text.split('</think>')[-1].lstrip('\\n') %}
  {% endif %}
  {# roles #}
<|start|>{{ message.role }}{{ '' if 'tool_calls' not in message else ' calls' }}
{% generation %}{{ text }}{% endgeneration %}<|eos|>
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant
{% endif %}"""
ADDING_BOS = {
    "type": "TemplateProcessing",
    "single": [
        {"SpecialToken": {"id": "<|bos|>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
    "special_tokens": {"<|bos|>": {"id": "<|bos|>", "ids": [0], "tokens": ["<|bos|>"]}},
}


def change(folder, **changes):
    for stem, values in changes.items():
        write_json(folder / f"{stem}.json", read_json(folder / f"{stem}.json") | values)


def shipped(folder, template=CHAT_TEMPLATE, **tokenizer):
    write_tokenizer(folder, 384)
    write_json(folder / "config.json", {"vocab_size": 384})
    as_saved = {"chat_template": template, "tokenizer_class": "PreTrainedTokenizerFast"}
    change(folder, tokenizer=tokenizer, tokenizer_config=as_saved)
    write_bundle_tokenizer(checkpoint=folder, output=folder / "out")
    return GenaiTokenizer(folder / "out")


def checks(tokenizer, strict=True):
    return {check.name: check for check in check_fidelity(tokenizer, strict=strict)}


def test_a_template_that_genai_reads_rightly_is_shipped_as_it_is(tmp_path):
    tokenizer = shipped(tmp_path)
    assert tokenizer.template == CHAT_TEMPLATE and ORIGINAL not in tokenizer.settings
    assert {check.status for check in checks(tokenizer).values()} == {"passed"}


def test_searches_whitespace_tools_and_replacements_are_rewritten(tmp_path):
    tokenizer = shipped(tmp_path, THINKING)
    assert tokenizer.original == THINKING != tokenizer.template
    assert checks(tokenizer)["template_rendering"].status == "passed"
    chat = [("user", "a/quiet"), ("assistant", "<think>hidden</think>\nb"), ("user", "c")]
    text = tokenizer.decode(tokenizer.chat([{"role": r, "content": c} for r, c in chat]))
    assert text == "user\na\nassistant\nb\nuser\nc\nassistant\n"


def test_a_difference_in_rare_chats_warns_and_one_in_all_fails(tmp_path):
    unmended = (
        THINKING.replace('.replace("/quiet", "")', "").replace("\n  ", "").replace("%}\n", "%}")
    )
    unmended = unmended.replace("{% generation %}", "").replace("{% endgeneration %}", "")
    unmended = unmended.replace("#}\n", "#}").replace("%}  ", "%}")
    shipped(tmp_path, unmended)
    change(tmp_path / "out", tokenizer_config={"chat_template": unmended})
    rare = checks(GenaiTokenizer(tmp_path / "out"))["template_rendering"]
    assert rare.status == "warning" and "With reasoning: GenAI gives" in rare.detail

    change(tmp_path / "out", tokenizer_config={"chat_template": "x" + unmended})
    assert checks(GenaiTokenizer(tmp_path / "out"))["template_rendering"].status == "failed"
    assert (
        checks(GenaiTokenizer(tmp_path / "out"), strict=False)["template_rendering"].status
        == "warning"
    )


@pytest.mark.parametrize(
    ("normalizer", "status", "example"),
    [("StripAccents", "warning", "'"), ("Lowercase", "failed", '"The tide')],
)
def test_a_normaliser_that_genai_skips_is_reported(tmp_path, normalizer, status, example):
    check = checks(shipped(tmp_path, normalizer={"type": normalizer}))["token_ids"]
    assert check.status == status and f"For {example}" in check.detail


def test_a_warning_is_published_and_shown(project):
    rare = {"type": "Replace", "pattern": {"String": "€"}, "content": "EUR"}
    as_saved = {"tokenizer_class": "PreTrainedTokenizerFast"}
    change(write_toy(project / "toy"), tokenizer={"normalizer": rare}, tokenizer_config=as_saved)
    unshared = {"weight_sharing": True, "validation": {"twin": False, "emulator": False}}
    project.configure({"toy": TOY | unshared})
    assert "toy: warning: token_ids: 1 of" in project.build("assets/toy", brief=True)
    assert project.report("toy")["format_version"] == 2
    assert "! warning" in (project / "reports/toy/report.html").read_text()
    assert "warning token_ids" in project.cli("verify", "assets/toy")


def test_a_model_with_no_template_gets_its_bos(tmp_path):
    tokenizer = shipped(tmp_path, None, post_processor=ADDING_BOS)
    assert tokenizer.ask("a b") == [0, *tokenizer.encode("a b")]
    stock = tokenizer.apply(
        tokenizer.settings["chat_template"], Conversation("", [{"role": "user", "content": "a b"}])
    )
    assert tokenizer.encode(stock) == tokenizer.ask("a b")
    texts = PACKAGE / "quantize/texts"
    given = {"text": texts / "calibration.txt", "chats": texts / "calibration_chats.json"}
    write_tokens(tokenizer=tmp_path / "out", length=32, total=256, output=tmp_path / "t", **given)
    sequences = json.loads((tmp_path / "t").read_text())["sequences"]
    assert {(sequence[0], len(sequence)) for sequence in sequences} == {(0, 32)}
    (plain := tmp_path / "plain").mkdir()
    bare = shipped(plain, None)
    said = Conversation("", [{"role": "user", "content": "a b"}])
    assert bare.apply(bare.settings["chat_template"], said) == "a b"
    assert bare.ask("a b") == tokenizer.encode("a b")


def test_a_template_file_wins_over_the_original_in_a_bundles_settings(tmp_path):
    first = shipped(tmp_path, THINKING).folder
    (first / "config.json").write_bytes((tmp_path / "config.json").read_bytes())
    (first / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    write_bundle_tokenizer(checkpoint=first, output=tmp_path / "second")
    assert GenaiTokenizer(tmp_path / "second").original == CHAT_TEMPLATE


def sentencepiece():
    pieces = Tokens(models.BPE(unk_token="<unk>", byte_fallback=True))
    pieces.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    pieces.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    alphabet = [*string.ascii_letters, *"▁\n.?"]
    trainer = trainers.BpeTrainer(
        special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=alphabet
    )
    pieces.train_from_iterator(["north"], trainer)
    return pieces


@pytest.mark.parametrize(
    ("name", "legacy", "after_bos"),
    [
        ("LlamaTokenizer", False, "n"),
        ("LlamaTokenizer", True, "▁"),
        ("CodeLlamaTokenizer", True, "n"),
    ],
)
def test_plain_text_keeps_its_first_space_in_genie(tmp_path, name, legacy, after_bos):
    pieces = sentencepiece()
    pieces.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    wanted = {text: pieces.encode(text).ids for text in ("north", " north", "\nnorth")}
    pieces.pre_tokenizer = pre_tokenizers.Metaspace(split=False)  # the class replaces it
    pieces.save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": name, "legacy": legacy})
    write_json(tmp_path / "config.json", {"vocab_size": 384})
    write_bundle_tokenizer(checkpoint=tmp_path, output=tmp_path / "out")
    prompts = Prompts(tmp_path / "out", [2])
    for text, ids in wanted.items():
        sent = prompts.render([{"role": "user", "content": text}])
        assert prompts.tokenizer.encode(sent, add_special_tokens=False).ids == ids
    assert prompts.tokenizer.encode("<s>north").tokens[2][0] == after_bos


def test_a_llama_tokenizer_gets_no_stray_space_after_its_markers(tmp_path):
    pieces = sentencepiece()
    pieces.save(str(tmp_path / "tokenizer.json"))
    template = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"
    settings = {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>", "bos_token": "<s>"}
    write_json(tmp_path / "tokenizer_config.json", settings | {"chat_template": template})
    write_json(tmp_path / "config.json", {"vocab_size": 384})
    write_bundle_tokenizer(checkpoint=tmp_path, output=tmp_path / "out")
    assert GenaiTokenizer(tmp_path / "out").ask("north") == pieces.encode("<s>north</s>").ids
    (tmp_path / "out/tokenizer.json").write_bytes((tmp_path / "tokenizer.json").read_bytes())
    found = checks(GenaiTokenizer(tmp_path / "out"))["token_ids"].metrics["differences"]
    assert any(example.startswith("For '<s>Which way") for example in found)


word = st.sampled_from(
    ["'a'", '"ab"', "''", "m.role", "m['content']", "m.content | trim", "x ~ 'b'"]
)
among = word | st.sampled_from(["m", "['a', 'user']", "messages[0].content.strip()", "(x + 'c')"])
search = st.builds("{} {} {}".format, word, st.sampled_from(["in", "not in"]), among)
search |= st.builds("{} {} {}".format, word, st.sampled_from(["==", "!="]), word) | word
condition = st.builds(
    "{}{} {} {}".format,
    st.sampled_from(["", "not "]),
    search,
    st.sampled_from(["and", "or"]),
    search,
)
space = st.sampled_from(["", " ", "\n", "\n  ", '"\\'])


@pytest.mark.parametrize(
    "joined",
    ["n % 2 ~ a", "a ~ n // 2", "2 ** n ~ a", "-n ~ a", "n is odd ~ a", "n is not odd ~ a"],
)
def test_brackets_around_a_concatenation_split_nothing_that_binds_tighter(joined):
    said, setting = Conversation("", []), "{% set n = 3 %}{% set a = 'x' %}"
    value = render(f"{setting}{{{{ {joined} }}}}", said, {})
    template = f"{setting}{{{{ {joined} == '{value}' }}}}"
    assert render(rewrite_template(template, {}), said, {}) == "True"


@pytest.mark.parametrize("sought", ["n % 2", "n // 2", "n / 3", "1 ** n"])
def test_the_whole_of_an_arithmetic_operand_is_sought(sought):
    template = f"{{% set n = 3 %}}{{% set ones = [1] %}}{{{{ {sought} in ones }}}}"
    assert render(rewrite_template(template, {}), Conversation("", []), {}) == "True"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return shipped(tmp_path_factory.mktemp("engine"))


@settings(max_examples=150)
@example("'a' in 'a' and x ~ 'b' in ['a', 'user']", [""] * 4, "")
@example("x ~ 'b' == 'c' or x ~ 'b' and ''", [""] * 4, "")
@given(condition, st.lists(space, min_size=4, max_size=4), st.text("ab c", max_size=4))
def test_rewriting_keeps_the_meaning_in_both_engines(engine, test, gaps, content):
    template = "{}".join(
        [
            "{% set x = 'a' %}{% for m in messages %}",
            "{% if TEST %}",
            "yes{% endif %}",
            "{{- 1 }}",
            "{% endfor %}",
        ]
    )
    for gap in gaps:
        template = template.replace("{}", gap, 1)
    template = template.replace("TEST", test)
    said = Conversation("", [{"role": "user", "content": content}])
    wanted, other = render(template, said, {}), rewrite_template(template, {})
    assert wanted is not None
    assert render(other, said, {}) == wanted == engine.apply(other, said)
