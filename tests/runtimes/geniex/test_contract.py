"""GenieX has no x86 build, so these tests restate what its loaders read and refuse."""

import re
import shutil

import pytest

from npu_assets.base.errors import BuildError
from npu_assets.base.files import read_json, write_json
from npu_assets.bundle.manifest import read_manifest, write_manifest
from npu_assets.llm.decoder_network import read_network
from npu_assets.qnn.inspect import describe
from npu_assets.qnn.metadata import parse_metadata
from npu_assets.runtimes.geniex.contract import find_graph_faults, find_rope_faults
from npu_assets.runtimes.geniex.metadata import write_metadata
from npu_assets.validate.structure_level import run_structure_checks

GRAPH = re.compile(r"[a-z]+_ar(\d+)_cl(\d+)_(\d+)_of_(\d+)")
ROPE = {"type": "rope", "rope-dim": 8, "rope-theta": 1e4}
LONG = {"rope-type": "longrope", "original-max-position-embeddings": 4096}


def read_back(bundle):
    return {path.name: parse_metadata(describe(path), path) for path in bundle.glob("*.bin")}


@pytest.mark.parametrize("name", ["toy", "plain"])
def test_a_bundle_has_what_every_known_loader_reads(built, name):
    bundle = built / "assets" / name
    binaries, metadata = read_back(bundle), read_json(bundle / "metadata.json")
    graphs = [
        GRAPH.fullmatch(g.name).groups() for binary in binaries.values() for g in binary.graphs
    ]
    wanted = [(window, 64, part, 3) for window in (1, 8) for part in (1, 2, 3)]
    assert sorted(tuple(map(int, graph)) for graph in graphs) == wanted
    assert any(binary.shares_weights for binary in binaries.values()) == (name == "toy")

    assert metadata["model_id"].startswith("llama_v3_")
    assert metadata["architectures"] == "LlamaForCausalLM"
    assert metadata["genie"] == {"supports_vision": False, "context_lengths": [64]}
    parts = {int(GRAPH.fullmatch(key)[3]): part for key, part in metadata["model_files"].items()}
    assert list(parts[1]["inputs"]) == ["input_ids"]
    assert parts[2]["inputs"]["past_key_0_in"]["shape"][:3] == [2, 1, 16]
    assert parts[3]["outputs"]["logits"]["shape"][-1] == 384
    newest = metadata["geniex"]
    assert (newest["dialog_type"], newest["ctx_bins"]) == ("basic", sorted(binaries))
    assert newest["context"] == {"max_context_length": 64, "bos_token": -1, "eos_token": [1]}
    assert newest["positional_encoding"] == {"rope_theta": 10000}
    assert read_json(bundle / "tokenizer_config.json")["chat_template"]
    assert f"geniex infer local/{name}" in (bundle / "README.md").read_text()


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        (ROPE | {"rope-scaling": {"rope-type": "llama3"}}, None),
        (ROPE | {"rope-scaling": LONG | {"factor": 32}}, None),
        (ROPE | {"rope-scaling": LONG | {"factor": 4}}, "131072 positions"),
        (ROPE | {"rope-scaling": {"rope-type": "linear"}}, "'linear' for none"),
        (ROPE | {"rope-scaling": {"rope-type": "yarnrope"}}, "'yarnrope' for none"),
        (ROPE | {"rope-dim": 6}, "whole of each head"),
        ({"type": "none"}, "whole of each head"),
        ([ROPE, ROPE], "two kinds of RoPE"),
    ],
)
def test_rope_that_it_would_get_wrong_is_named(encoding, words):
    assert [words in fault for fault in find_rope_faults(encoding, 16)] == [True] * bool(words)


def test_too_many_binaries_and_hashed_names_are_named(built):
    network = read_network(next((built / "build/layout").glob("[!.]*.json")))
    [binary, *_] = read_back(built / "assets/toy").values()
    assert not list(find_graph_faults(dict.fromkeys(map(str, range(32)), binary), network))
    [fault] = find_graph_faults(dict.fromkeys(map(str, range(33)), binary), network)
    assert "at most 32 binaries" in fault
    hashed = binary.graphs[0].model_copy(update={"name": f"{binary.graphs[0].name}_123_0"})
    [fault] = find_graph_faults({"a": binary.model_copy(update={"graphs": (hashed,)})}, network)
    assert "needs bare graph names" in fault


def test_qualcomms_file_is_kept_and_an_obstacle_stops_only_those_who_asked(built, tmp_path):
    def write(output, required=False):
        layout = next((built / "build/layout").glob("[!.]*.json"))
        given = {"layout": layout, "checkpoint": built / "toy", "source": "binaries"}
        folders = dict.fromkeys(("binaries", "genie"), tmp_path)
        metadata = next((built / "build/inspect").glob("[!.]*"))
        write_metadata(**given, **folders, metadata=metadata, required=required, output=output)

    config = read_json(built / "assets/toy/genie_config.json")
    write_json(tmp_path / "genie_config.json", config)
    theirs = {"model_id": "qwen3_4b", "model_files": {"part1_of_3.bin": {}}, "tool_versions": {}}
    write_json(tmp_path / "metadata.json", theirs)
    write(tmp_path / "kept")
    kept = read_json(tmp_path / "kept/metadata.json")
    assert theirs.items() <= kept.items() and kept["geniex"]["context"]["eos_token"] == [1]
    for number, foreign in enumerate(('{"model_id": "org/tuned"}', "[]", "")):
        (tmp_path / "metadata.json").write_text(foreign)
        write(tmp_path / str(number))
        assert read_json(tmp_path / f"{number}/metadata.json")["model_id"].startswith("llama_v3_")

    config["dialog"]["engine"]["model"]["positional-encoding"]["rope-scaling"] = {
        "rope-type": "linear"
    }
    write_json(tmp_path / "genie_config.json", config)
    write(tmp_path / "without")
    assert [path.name for path in (tmp_path / "without").iterdir()] == ["obstacle.txt"]
    with pytest.raises(BuildError, match="asks for geniex, which cannot run this model"):
        write(tmp_path / "asked", required=True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda metadata: metadata["model_files"].popitem(), "no entry for part 3"),
        (lambda metadata: metadata["geniex"]["context"].update(eos_token=[]), "does not say what"),
    ],
)
def test_a_file_that_would_mislead_it_fails_the_structure_level(built, tmp_path, change, words):
    bundle = shutil.copytree(built / "assets/toy", tmp_path / "moved")
    metadata = read_json(bundle / "metadata.json")
    change(metadata)
    write_json(bundle / "metadata.json", metadata)
    write_manifest(bundle, read_manifest(bundle))
    [failed] = (check for check in run_structure_checks(bundle) if check.status == "failed")
    assert failed.name == "geniex_contract" and words in failed.detail
