"""The config as people write it."""

import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.config.fields import host_path
from npu_assets.config.load import load_config
from npu_assets.config.settings import json_schema
from npu_assets.config.strict_yaml import MAX_BYTES, read_yaml
from support.projects import REPOSITORY

ENTRY = "models:\n  mine:\n    source: local\n    checkpoint: modèle\n    chip: x-elite\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content):
        Path("my.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config([Path("my.yaml")])

    return load


def refusal(load, content):
    with pytest.raises(BuildError) as caught:
        load(content)
    return str(caught.value)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_encoding_and_line_ending_reads_the_same(load, encoding, ending):
    config = load(ENTRY.replace("\n", ending).encode(encoding))
    assert config.models["mine"] == load(ENTRY).models["mine"]
    assert config.models["mine"].checkpoint == "modèle"
    assert files.read_text(Path("my.yaml"), MAX_BYTES) == ENTRY


def test_letter_case_and_quoted_numbers_are_taken(load):
    text = ENTRY.replace("x-elite", "Snapdragon X ELITE crd").replace("local", "Local")
    entry = load(f"{text}    precision: W8A16\n    context_length: '512'\n").models["mine"]
    assert (entry.chip, entry.precision, entry.context_length) == ("x-elite", "w8a16", (512,))


def test_a_revision_that_looks_like_a_number_stays_as_written(load):
    assert load(f"{ENTRY}    revision: 2.40\n").models["mine"].revision == "2.40"


def test_a_number_from_the_command_line_that_lost_its_zero_is_refused():
    with pytest.raises(BuildError, match=r"--config: .*revision: 2\.4 was read as a number"):
        load_config(overrides={"models": {"smollm2_135m": {"revision": 2.40}}})


def test_a_file_adds_entries_and_changes_single_keys_of_shipped_ones(load):
    config = load(f"{ENTRY}  smollm2_135m:\n    weight_sharing: no\n")
    assert config.models["smollm2_135m"].weight_sharing is False
    assert config.models["smollm2_135m"].checkpoint == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert "mine" in config.models


def test_anchors_and_merges_share_settings(load):
    text = (
        "x-base: &b {source: local, checkpoint: a, chip: 888}\nmodels: {m: {<<: *b, checkpoint: c}}"
    )
    entry = load(text).models["m"]
    assert (entry.chip, entry.checkpoint) == ("888", "c")


@pytest.mark.parametrize(
    ("addition", "expected"),
    [
        ("    chip: x-plus\n", "my.yaml:6: Duplicate key 'chip', first given at my.yaml:5"),
        ("    context_lenght: 512\n", "my.yaml:6: .*Did you mean 'context_length'"),
        ("    validation: {max_k1: 1}\n", "my.yaml:6: .*Did you mean 'max_kl'"),
        ("    precision: w8a61\n", "my.yaml:6: .*Did you mean 'w8a16'"),
        ("    context_length: many\n", "my.yaml:6: .*valid integer.*'many'"),
        ("    context_length: 9999999\n", "my.yaml:6: .*131072"),
        (
            "    context_length: 64\n    prompt_window: 64\n",
            "my.yaml:6: .*at least twice prompt_window",
        ),
        ("    devices: [laptop]\n", "my.yaml:6: .*'laptop' is not under"),
        ("\tprecision: w8a16\n", "my.yaml:6: Not valid YAML"),
        ("release: [mnie]\n", "my.yaml:6: .*Did you mean 'mine'"),
        ("modles: {}\n", "my.yaml:6: .*Did you mean 'models'"),
        ("  ../up: {source: local, checkpoint: a, chip: 888}\n", "cannot name a folder"),
        ("  b: {source: locl}\n", "my.yaml:6: .*Did you mean 'local'"),
        ("  b: {source: local, chip: 888}\n", "my.yaml:6: .*'checkpoint' is required"),
        ("  b: {source: local, checkpoint: a, chip: x-elit}\n", ":6: .*Did you mean 'x-elite'"),
        (
            "  b: {source: local, checkpoint: a, chip: [rb3-gen2], weight_sharing: true}\n",
            "my.yaml:6: .*rb3-gen2 .* has no weight sharing",
        ),
    ],
)
def test_a_fault_gets_one_message_with_file_and_line(load, addition, expected):
    with pytest.raises(BuildError, match=expected) as caught:
        load(ENTRY + addition)
    assert "\n" not in str(caught.value)


def test_limits_on_size_aliases_and_depth(load):
    assert "over the limit" in refusal(load, "#" * (MAX_BYTES + 1))
    laughs = "".join(f"x-{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(30))
    assert "aliases expanded" in refusal(load, f"x-0: &a0 [ha]\n{laughs}")
    assert "Nested over" in refusal(load, "x-a: " + "[" * 50 + "]" * 50)
    assert "my.yaml:1" in refusal(load, "x-a: " + "[" * 50_000)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r"C:\Users\Me\my model", "/mnt/c/Users/Me/my model"),
        ("d:/data/text.txt", "/mnt/d/data/text.txt"),
        (r"\\wsl.localhost\Ubuntu\home\me", "/home/me"),
        (r"models\net.onnx", "models/net.onnx"),
        ("~/text.txt", "/home/someone/text.txt"),
    ],
)
def test_paths_under_wsl(written, meant, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    assert host_path(written, wsl=lambda: True) == Path(meant)


def test_a_windows_path_outside_wsl_is_refused():
    with pytest.raises(ValueError, match="not WSL"):
        host_path(r"C:\models", wsl=lambda: False)


def test_the_shipped_schema_is_current():
    shipped = json.loads((REPOSITORY / "config/schema.json").read_text())
    assert shipped == json_schema(), "run: npu-assets schema > config/schema.json"


def test_the_starter_config_loads():
    assert load_config([REPOSITORY / "config/starter.yaml"]).release == ("my_model",)


PIECES = [*"\n\t :-[]{},&*!|>'\"#?%@~\0", "<<", "---", "\n    ", "chip", "models", "é", "1e999"]
REUSING = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
TREES = st.recursive(
    st.none() | st.text(max_size=8) | st.sampled_from(["local", "x-elite", "64", "true", "-1"]),
    lambda tree: (
        st.lists(tree, max_size=3) | st.dictionaries(st.text(max_size=4), tree, max_size=3)
    ),
    max_leaves=6,
)


def loads_or_is_refused(load, text):
    try:
        assert load(text).models["smollm2_135m"].chips
    except BuildError as error:
        assert "my.yaml" in str(error)


@REUSING
@given(st.lists(st.tuples(st.integers(0, len(ENTRY)), st.sampled_from(PIECES)), max_size=5))
def test_damaged_text_never_crashes_the_reader(load, insertions):
    text = ENTRY
    for place, piece in insertions:
        text = text[:place] + piece + text[place:]
    loads_or_is_refused(load, text)


@pytest.fixture(scope="module")
def kinds():
    definitions = json_schema()["$defs"].values()
    return [d["properties"] for d in definitions if "source" in d.get("properties", ())]


@REUSING
@given(st.data())
def test_any_value_under_any_key_never_crashes_the_settings(load, kinds, data):
    keys = data.draw(st.sampled_from(kinds))
    entry = {"source": keys["source"]["const"], "chip": "x-elite"}
    entry |= data.draw(st.dictionaries(st.sampled_from(sorted(keys)), TREES, max_size=3))
    loads_or_is_refused(load, json.dumps({"models": {"m": entry}}, ensure_ascii=False))


@REUSING
@given(st.dictionaries(st.text("abc é", max_size=4), TREES, max_size=3))
def test_json_reads_back_as_written(tmp_path, document):
    (tmp_path / "c.json").write_text(json.dumps(document))
    try:
        assert read_yaml(tmp_path / "c.json") == document
    except BuildError:  # YAML has no surrogate pairs, and `<<` merges
        assert "\\ud" in json.dumps(document) or "<<" in json.dumps(document)
