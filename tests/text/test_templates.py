"""What a chat template is given, and which one is used, in Jinja and in stock GenAI."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_assets.base.errors import BuildError
from npu_assets.base.files import read_json, write_json
from npu_assets.base.resources import PACKAGE
from npu_assets.models.adapted import adapt
from npu_assets.runtimes.genai.tokenizer import GenaiTokenizer
from npu_assets.text.calibration_tokens import write_tokens
from npu_assets.text.chat_template import WHITE_SPACE, Conversation, freeze_date
from npu_assets.validate.tasks import pose
from support.adapters import write_adapter
from support.tokenizers import write_bundle_tokenizer
from support.toys import CHAT_TEMPLATE, write_tokenizer, write_toy

QUESTION = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "lamp", "parameters": {}}}]
PLAIN = "\nplain {{ messages[0].content }} \n"
WITH_TOOLS = "  {% for tool in tools %}\n{{ tool.function.name }}\n{% endfor %}\n"


def ship(folder, template, **named):
    write_tokenizer(folder, 384)
    write_json(folder / "config.json", {"vocab_size": 384})
    path = folder / "tokenizer_config.json"
    write_json(path, read_json(path) | {"chat_template": template, **named})
    write_bundle_tokenizer(checkpoint=folder, output=folder / "out")
    return GenaiTokenizer(folder / "out")


def in_genai(tokenizer, messages=QUESTION, tools=None):
    return tokenizer.apply(tokenizer.template, Conversation("", messages, tools))


def test_a_template_gets_the_variables_of_transformers(tmp_path):
    template = (
        "{{ pad_token }} {{ unk_token }} {{ eot_token }} {{ marker }} {{ bos_token is defined }}"
        " {{ tools is defined }} {{ tools is none }} {{ documents is none }} {{ '\\u00e9' }}"
    )
    named = {"pad_token": "<|reserved_0|>", "eot_token": "<|eos|>", "bos_token": None}
    tokenizer = ship(tmp_path, template, **named, extra_special_tokens={"marker": "<|start|>"})
    wanted = "<|reserved_0|> <|bos|> <|eos|> <|start|> False True True True é"
    assert in_genai(tokenizer) == wanted
    assert tokenizer.ask("Hi") == tokenizer.encode(wanted)


def test_checks_get_the_fixed_day_whatever_the_format_is_made_of(tmp_path):
    template = "{% set form = '%-d ' ~ '%B %Y' %}{{ strftime_now(form) }}"
    tokenizer = ship(tmp_path, CHAT_TEMPLATE)
    assert tokenizer.apply(freeze_date(template), Conversation("", QUESTION)) == "1 January 2025"


def test_a_templates_own_refusal_reaches_the_user(tmp_path):
    tokenizer = ship(
        tmp_path, "{{ raise_exception('No greetings') if messages[0].content == 'Hi' }}"
    )
    with pytest.raises(BuildError, match=r"refuses this chat \(No greetings\)"):
        tokenizer.ask("Hi")


@pytest.mark.parametrize("form", ["list", "files"])
def test_the_template_for_tools_is_used_when_there_are_tools(tmp_path, form):
    listed = [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": WITH_TOOLS}]
    if form == "files":
        (tmp_path / "chat_template.jinja").write_text(PLAIN)
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(WITH_TOOLS)
    tokenizer = ship(tmp_path, listed if form == "list" else "unused")
    assert in_genai(tokenizer) == "\nplain Hi "
    assert in_genai(tokenizer, tools=TOOLS) == "lamp\n"
    assert in_genai(tokenizer, tools=[]) == ""


def test_an_adapters_templates_replace_all_of_the_bases(tmp_path):
    base = write_toy(tmp_path / "base")
    (base / "additional_chat_templates").mkdir()
    (base / "additional_chat_templates/tool_use.jinja").write_text(WITH_TOOLS)
    lora = write_adapter(tmp_path / "lora", base)
    adapt(checkpoint=base, adapter=lora, output=tmp_path / "kept")
    assert (tmp_path / "kept/additional_chat_templates/tool_use.jinja").is_file()
    (lora / "chat_template.jinja").write_text(PLAIN)
    adapt(checkpoint=base, adapter=lora, output=tmp_path / "replaced")
    assert not (tmp_path / "replaced/additional_chat_templates").exists()


@pytest.mark.parametrize(
    ("template", "cause"), [(CHAT_TEMPLATE, "template ignores them"), (None, "no chat template")]
)
def test_tools_that_the_model_would_never_hear_of_stop_the_build(tmp_path, template, cause):
    folder, lines = ship(tmp_path, template).folder, tmp_path / "lines.jsonl"
    plain = {"messages": QUESTION, "contains": "on"}
    lines.write_text("\n".join(map(json.dumps, [*[plain] * 200, plain | {"tools": TOOLS}])))
    with pytest.raises(BuildError, match=f"lines.jsonl:201: .*{cause}"):
        pose(tasks=lines, tokenizer=folder, context_length=None, output=tmp_path / "posed")
    texts = {"text": lines, "chats": PACKAGE / "quantize/texts/calibration_chats.json"}
    with pytest.raises(BuildError, match=f"lines.jsonl:201: .*{cause}"):
        write_tokens(tokenizer=folder, **texts, length=32, total=128, output=tmp_path / "tokens")


def test_a_task_is_posed_with_its_documents(tmp_path):
    tokenizer = ship(tmp_path, "{{ documents[0].text if documents }}")
    line = {"prompt": "Hi", "contains": "on", "documents": [{"text": "Lamps are on."}]}
    (tasks := tmp_path / "tasks.jsonl").write_text(json.dumps(line))
    pose(tasks=tasks, tokenizer=tokenizer.folder, context_length=None, output=tmp_path / "posed")
    assert read_json(tmp_path / "posed")["cases"][0]["tokens"] == tokenizer.encode("Lamps are on.")


def test_trim_and_strip_are_pythons(tmp_path):
    template = (
        "{% set text = messages[0].content %}{% set ends = messages[0].role %}"
        "{{ text | trim }}|{{ text | trim(ends) }}|{{ text.lstrip() }}|{{ text.rstrip(ends) }}"
    )
    tokenizer = ship(tmp_path, template)
    letters = st.sampled_from(WHITE_SPACE) | st.sampled_from("a.。あéà🙂")

    @settings(max_examples=30)
    @given(st.text(letters, max_size=8), st.text(letters, max_size=6))
    def agrees(text, ends):
        wanted = f"{text.strip()}|{text.strip(ends)}|{text.lstrip()}|{text.rstrip(ends)}"
        assert in_genai(tokenizer, [{"role": ends, "content": text}]) == wanted

    agrees()


def test_tojson_takes_the_arguments_of_transformers(tmp_path):
    template = (
        "{% set value = messages[0].content %}{{ value | tojson(indent=2, ensure_ascii=false) }}"
        "{{ value | tojson(true, sort_keys=true, separators=(',', ':')) }}"
    )
    tokenizer = ship(tmp_path, template)
    texts = st.text(st.characters(codec="utf-8", min_codepoint=1), max_size=5)
    leaves = st.none() | st.booleans() | st.integers(-9, 9) | texts
    values = st.recursive(leaves, lambda v: st.lists(v) | st.dictionaries(texts, v), max_leaves=8)

    @settings(max_examples=30)
    @given(values)
    def agrees(value):
        wanted = json.dumps(value, indent=2, ensure_ascii=False)
        wanted += json.dumps(value, sort_keys=True, separators=(",", ":"))
        assert in_genai(tokenizer, [{"role": "user", "content": value}]) == wanted

    agrees()


def test_a_template_that_genai_cannot_render_stops_a_local_build_at_once(tmp_path):
    toy = write_toy(tmp_path / "toy")
    (toy / "chat_template.jinja").write_text("{{ messages[0].content | wordwrap(9) }}")
    write_bundle_tokenizer(checkpoint=toy, output=tmp_path / "delivered", source="binaries")
    with pytest.raises(BuildError, match="GenAI cannot render the chat template"):
        write_bundle_tokenizer(checkpoint=toy, output=tmp_path / "local", source="local")
