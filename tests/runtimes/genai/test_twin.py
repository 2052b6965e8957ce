"""Each twin check passes on a sound twin, and fails when its fault is planted."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime_genai as og
import pytest
from onnx import numpy_helper
from safetensors.numpy import load_file, save_file

from npu_assets.base.errors import BuildError
from npu_assets.base.resources import PACKAGE
from npu_assets.bundle.results import decide_verdict, read_checks
from npu_assets.config.chips import find_chip
from npu_assets.config.validation import Answer
from npu_assets.runtimes.genai import stages
from npu_assets.runtimes.genai.twin import write_twin
from npu_assets.text.calibration_tokens import write_tokens
from npu_assets.validate import parts, twin_level
from npu_runner.sessions.genai import Model
from support.llm_rig import build_graphs
from support.tokenizers import write_bundle_tokenizer
from support.toys import SPECIAL_TOKENS, write_toy

TEXT = PACKAGE / "validate/evaluation.txt"
CHATS = PACKAGE / "quantize/texts/calibration_chats.json"
STRESS_SEQUENCES = 13


class Case:
    def __init__(self, folder):
        self.folder = folder
        self.toy, self.graphs, self.twin, self.tokenizer = (
            folder / name for name in ("toy", "graphs", "twin", "tokenizer")
        )

    def write_twin(self):
        shutil.rmtree(self.twin, ignore_errors=True)
        write_twin(
            graphs=self.graphs, checkpoint=self.toy, tokenizer=self.tokenizer, output=self.twin
        )

    def calibrate_on(self, text, total=4096):
        output = self.folder / "tokens.json"
        write_tokens(
            tokenizer=self.tokenizer, text=text, chats=CHATS, length=64, total=total, output=output
        )
        return json.loads(output.read_text())["sequences"]

    def checks(self, **changes):
        arguments = {
            "twin": self.twin,
            "graphs": self.graphs,
            "quantized": self.folder / "quantized",
            "checkpoint": self.toy,
            "calibration": self.folder / "tokens.json",
            "text": TEXT,
            "max_kl": 0.02,
            "max_generation_kl": 0.05,
            "max_text_kind_kl": 0.03,
            "max_overshoot": 1.25,
            "min_part_sqnr_db": 15,
            "answers": [],
            "brief": False,
            "output": self.folder / "checks.json",
        }
        twin_level.check(**arguments | changes)
        return {check.name: check for check in read_checks(arguments["output"])}

    def failures(self, **changes):
        return {n: c.detail for n, c in self.checks(**changes).items() if c.status == "failed"}

    def sample(self):
        output = self.folder / "sample.json"
        paths = {"graphs": self.graphs, "checkpoint": self.toy, "tokenizer": self.tokenizer}
        parts.emulate_sample(**paths, chip=find_chip("x-elite"), min_sqnr_db=15, output=output)
        return read_checks(output)


@pytest.fixture
def case(once, tmp_path):
    def make(folder):
        made = Case(folder)
        write_toy(made.toy)
        write_bundle_tokenizer(checkpoint=made.toy, output=made.tokenizer)
        build_graphs(
            made.toy,
            folder,
            sequences=made.calibrate_on(CHATS.with_name("calibration.txt")),
        )
        made.write_twin()

    return Case(shutil.copytree(once("twin", make), tmp_path / "case"))


def edit(path, change):
    model = onnx.load(path, load_external_data=False)
    change(model.graph)
    path.write_bytes(model.SerializeToString())


def change_tensor(graph, name, change):
    [tensor] = (tensor for tensor in graph.initializer if tensor.name == name)
    tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor)), name))


def scale_weights(case, graph, matrix, factor):
    def change(inner):
        """Under a new name, since a part's two graphs share what has the same."""
        name = f"{matrix}_0_scale"
        change_tensor(inner, name, lambda scales: scales * np.float32(factor))
        next(t for t in inner.initializer if t.name == name).name = "planted"
        next(node for node in inner.node if name in node.input).input[1] = "planted"

    edit(case.graphs / f"{graph}.onnx", change)
    case.write_twin()


def test_a_sound_twin_passes_every_check(case):
    checks = case.checks()
    names = "held_out_text quality text_kinds clipping generation context_limit answers parts"
    statuses = {name: check.status for name, check in checks.items()}
    assert statuses == dict.fromkeys(names.split(), "passed")
    assert checks["quality"].metrics["positions"] >= 512
    split = checks["quality"].metrics["kl_by_source"]
    assert sum(split.values()) == pytest.approx(checks["quality"].metrics["kl"], rel=0.35)
    assert 0 < split["activations"] < 0.1 * min(split["weights"], split["head"], split["kv_cache"])
    assert len(checks["generation"].metrics["kl"]) == 9
    assert len(checks["parts"].metrics["sqnr_db"]) == 6


def test_a_brief_run_says_what_it_left_out(case):
    checks = case.checks(brief=True)
    assert {n for n, c in checks.items() if c.status == "not_run"} == {
        "context_limit",
        "full_depth",
    }
    assert checks["quality"].metrics["positions"] == 768
    assert list(checks["generation"].metrics["kl"]) == ["second turn"]


def test_wrong_weights_in_a_prompt_graph(case):
    scale_weights(case, "prompt_2_of_3", "layer_1_down", 2)
    failures = case.failures()
    assert {"quality", "parts"} <= set(failures)
    assert failures["parts"].startswith("prompt_2_of_3 is")


def test_wrong_weights_in_a_token_graph(case):
    scale_weights(case, "token_2_of_3", "layer_0_o", -1)
    failures = case.failures()
    assert set(failures) == {"generation", "parts"}
    assert failures["parts"].startswith("token_2_of_3 is")


def test_a_late_window_whose_last_row_is_not_moved_back(case):
    def keep_row(graph):
        [node] = (node for node in graph.node if stages.LAST_ROW in node.output)
        node.CopyFrom(onnx.helper.make_node("Identity", node.input[1:], node.output))

    edit(case.twin / stages.POSITIONS_FILE, keep_row)
    failures = case.failures(max_kl=100, max_text_kind_kl=100)
    assert set(failures) == {"generation"}
    assert failures["generation"].startswith("context nearly full")


def test_a_context_that_genai_does_not_guard(case, monkeypatch):
    def unguarded(model):
        config = og.Config(str(model.folder))
        config.overlay('{"model": {"context_length": 99}, "search": {"max_length": 99}}')
        return og.Model(config)

    monkeypatch.setattr(Model, "_load", unguarded)
    assert set(case.failures()) == {"context_limit"}


def test_evaluation_text_that_was_calibrated_on(case):
    case.calibrate_on(TEXT)
    assert set(case.failures(brief=True)) == {"held_out_text"}


def test_a_reply_that_lacks_its_text(case):
    failures = case.failures(brief=True, answers=[Answer(prompt="Hello", contains="Paris")])
    assert set(failures) == {"answers"}
    assert "lacks 'Paris'" in failures["answers"]


def test_too_little_text_is_refused(case):
    (short := case.folder / "short.txt").write_text("Only a few words.")
    with pytest.raises(BuildError, match="Give at least 512"):
        case.checks(text=short)
    with pytest.raises(BuildError, match="Give at least 64"):
        case.calibrate_on(short)


def test_calibration_tokens_bounds_the_text_that_is_used(case):
    for total in (256, 1024):
        asked_for = case.calibrate_on(TEXT, total)[:-STRESS_SEQUENCES]
        assert 0.75 * total < sum(map(len, asked_for)) <= total


def test_the_evaluation_text_is_named_by_its_content_however_it_was_saved(case):
    def digest(name, content, encoding):
        (path := case.folder / name).write_bytes(content.encode(encoding))
        return case.checks(text=path, brief=True)["quality"].metrics["text_sha256"]

    words = TEXT.read_text()
    plain = digest("plain.txt", words, "utf-8")
    assert digest("notepad.txt", words.replace("\n", "\r\n"), "utf-8-sig") == plain
    assert digest("other.txt", words.replace("ferry", "barge"), "utf-8") != plain


def test_a_script_that_the_tokenizer_drops_is_left_out(case):
    content = json.loads((path := case.twin / "tokenizer.json").read_bytes())
    not_ascii = range(len(SPECIAL_TOKENS) + 0x80, len(SPECIAL_TOKENS) + 0x100)
    content["model"]["vocab"] = {
        f"unused{number}" if number in not_ascii else token: number
        for token, number in content["model"]["vocab"].items()
    }
    path.write_text(json.dumps(content))
    check = case.checks(brief=True)["text_kinds"]
    assert check.status == "passed"
    assert {"Japanese", "emoji"} & set(check.metrics["kinds"]) == {"emoji"}


def plant_outlier_for_other_scripts(toy):
    """One MLP channel of the last layer wakes only on the bytes that continue a UTF-8 character."""
    path = toy / "model.safetensors"
    weights = {name: x.astype(np.float32) for name, x in load_file(path).items()}
    continuing = slice(len(SPECIAL_TOKENS) + 0x80, len(SPECIAL_TOKENS) + 0xC0)
    weights["model.embed_tokens.weight"][:, 0] = 0
    weights["model.embed_tokens.weight"][continuing, 0] = 1
    for name in weights:
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weights[name][0] = 0
    for name in ("gate", "up"):
        weights[f"model.layers.1.mlp.{name}_proj.weight"][5] = 2 * np.eye(64)[0]
    save_file(weights, path)


@pytest.mark.parametrize("has_stress_texts", [True, False])
def test_an_outlier_that_only_other_scripts_wake(case, has_stress_texts):
    write_toy(case.toy, dtype=np.float32)
    plant_outlier_for_other_scripts(case.toy)
    english = case.folder / "english.txt"
    english.write_bytes(CHATS.with_name("calibration.txt").read_text().encode("ascii", "ignore"))
    sequences = case.calibrate_on(english)
    if not has_stress_texts:
        sequences = sequences[:-STRESS_SEQUENCES]
    shutil.rmtree(case.graphs), shutil.rmtree(case.folder / "quantized")
    build_graphs(case.toy, case.folder, sequences=sequences)
    case.write_twin()

    checks = case.checks(brief=True)
    failed = {name for name, check in checks.items() if check.status == "failed"}
    kinds = checks["text_kinds"].metrics["kinds"]
    clipped = {name for name, kind in kinds.items() if kind["clipped"]}
    if has_stress_texts:
        assert (failed, clipped) == (set(), set())
    else:
        assert failed == {"text_kinds", "clipping"}
        assert clipped == set(kinds) - {"a repeated word", "a repeated sign"}
        assert "Japanese" in checks["text_kinds"].detail
        assert "in layer 1 reaches" in checks["clipping"].detail


def test_the_emulator_on_the_first_layers_earns_no_verdict(case):
    checks = case.sample()
    assert [check.status for check in checks] == ["passed", "not_run"]
    assert decide_verdict(checks) == "structure-only"


def test_four_bit_weights_that_only_the_npu_misreads(case, tmp_path):
    def drop_zero_points(graph):
        for node in graph.node:
            if node.input[-1].endswith("_zero_point"):
                del node.input[-1]

    case.graphs = build_graphs(case.toy, tmp_path, "w4a16")
    edit(case.graphs / "token_2_of_3.onnx", drop_zero_points)
    check, _ = case.sample()
    assert check.status == "failed"
    assert check.detail.startswith("token graph 2 is")
