import json
from itertools import pairwise

import pytest

import npu_assets
from npu_assets.base import files
from npu_assets.bundle.results import summarize
from npu_assets.cli import main
from npu_assets.report.page import write_page
from npu_assets.report.speed import write_speed
from support.device_rig import altered

LLAMA_1B = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
}
LOCAL = {"source": "local", "checkpoint": "model", "chip": "x-elite", "precision": "w4a16"}


@pytest.fixture
def estimate(tmp_path):
    """Of a folder that holds config.json and nothing else."""

    def of(shape=None, **entry):
        (tmp_path / "model").mkdir(exist_ok=True)
        files.write_json(tmp_path / "model/config.json", LLAMA_1B | (shape or {}))
        [found] = npu_assets.estimate(
            "m", config={"models": {"m": LOCAL | entry}}, workdir=tmp_path
        )
        return found

    return of


def test_qualcomms_own_build_gets_its_published_speed(estimate):
    """39.9 tokens a second, and 58 ms."""
    [row] = estimate(source="hub_export", hub_model="llama_v3_2_1b_instruct").speed
    assert row["tokens_per_s"] == pytest.approx(39.9, rel=0.12)
    assert row["tokens_per_s_range"][0] < row["tokens_per_s"] < row["tokens_per_s_range"][1]
    assert row["first_window_ms_range"][0] < 58 < row["first_window_ms_range"][1]


def test_fewer_bits_and_a_shorter_context_are_smaller_and_faster(estimate):
    ladder = [{"precision": "w8a16"}, {}, {"bits": 4.3}, {"bits": 4.3, "head_bits": 4}]
    found = [estimate(**entry, context_length=[512, 4096]) for entry in ladder]
    for larger, smaller in pairwise(found):
        assert larger.memory_mb > larger.bundle_mb > smaller.bundle_mb
        assert larger.speed[0]["tokens_per_s"] < smaller.speed[0]["tokens_per_s"]
    short, long = found[0].speed
    assert (short["context"], long["context"]) == (512, 4096)
    assert short["tokens_per_s"] > long["tokens_per_s"]


def test_io_buffers_grow_with_each_context_and_device_memory_hardly_does(estimate):
    one, two = (estimate(context_length=c, prompt_window=128) for c in (4096, [2048, 4096]))
    cache_mb, logits_mb = 2 * 16 * 8 * 64 * 2048 / 1e6, 2 * 128256 * 129 / 1e6
    assert two.io_buffers_mb - one.io_buffers_mb == pytest.approx(2 * cache_mb + logits_mb, abs=1)
    assert two.memory_mb < 1.05 * one.memory_mb


def test_memory_grows_with_each_context_that_is_emulated(estimate):
    def host_mb(runtimes, contexts):
        return estimate(runtimes=runtimes, context_length=contexts).host_memory_mb

    three = host_mb(["genie"], [512, 1024, 4096])
    assert host_mb(["genie"], [4096]) < three < host_mb(["genie", "genai"], [512, 1024, 4096])
    assert host_mb(["genie", "Genie"], [512, 1024, 4096]) == three


@pytest.mark.parametrize(
    "entry",
    [
        {"chip": "8-gen-3"},
        {"chip": "x-plus"},
        {"context_length": 16384},
        {"shape": {"num_hidden_layers": 2}},
        {"shape": {"num_hidden_layers": 200}},
        {"shape": {"num_hidden_layers": 100}, "precision": "w8a16"},
    ],
)
def test_what_the_figures_do_not_cover_gets_no_speed(estimate, entry):
    assert estimate(**entry).speed == []


def test_faults_are_the_builds_own(estimate):
    with pytest.raises(npu_assets.BuildError, match=r"^m: .*Set `bits` to 4\.04"):
        estimate(bits=4.001)
    with pytest.raises(npu_assets.BuildError, match="gpt2"):
        estimate({"model_type": "gpt2"})
    with pytest.raises(npu_assets.BuildError, match="`source: onnx` has no estimate"):
        npu_assets.estimate("assets/minilm/")
    with pytest.raises(npu_assets.BuildError, match="cores is -1"):
        npu_assets.estimate("minilm", cores=-1)
    with pytest.raises(npu_assets.BuildError, match="nothing scores the tasks"):
        estimate(validation={"tasks": "example:tasks.jsonl", "max_task_drop": 0, "twin": False})


def test_the_command_writes_nothing_and_says_what_it_is(estimate, tmp_path, monkeypatch, capsys):
    estimate()
    monkeypatch.chdir(tmp_path)
    files.write_json(tmp_path / "c.yaml", {"models": {"m": LOCAL | {"chip": ["8-elite", "888"]}}})
    assert main(["estimate", "m", "--configfile", "c.yaml"]) == 0
    text = capsys.readouterr().out
    assert "an estimate for Qualcomm's runtime" in text and "context of m-888." in text
    assert main(["estimate", "m", "--json", "--configfile", "c.yaml"]) == 0
    phone, old = json.loads(capsys.readouterr().out)
    assert list(phone) == [
        *("name", "bundle_mb", "memory_mb", "io_buffers_mb"),
        *("build_minutes", "host_memory_mb", "disk_mb", "speed"),
    ]
    assert (len(phone["speed"]), old["speed"]) == (1, [])
    assert {path.name for path in tmp_path.iterdir()} == {"c.yaml", "model"}


def test_the_report_shows_the_same_estimate(estimate, built, tmp_path):
    [row] = estimate(precision="w8a16").speed
    with altered(built / "assets/plain", tmp_path / "bundle") as bundle:
        manifest = files.read_json(bundle / "manifest.json")
        manifest["model"]["contexts"] = [1024]
        files.write_json(bundle / "manifest.json", manifest)
    speed, summary, page = (tmp_path / name for name in ("speed", "summary", "page"))
    write_speed(checkpoint=tmp_path / "model", bundle=bundle, output=speed)
    summarize(bundle=bundle, results=[], skipped={}, require="twin", speed=speed, output=summary)
    write_page(
        summary=summary, bundle=bundle, layers=None, transports={}, emulators=[], output=page
    )
    assert files.read_json(summary)["estimated_speed"] == [row]
    assert f"<td>{row['tokens_per_s']}</td>" in page.read_text()
    assert "estimated_speed" not in built.report("plain")
