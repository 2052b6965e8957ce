"""A checkpoint is held to what came with the binaries."""

import pytest

from npu_assets.base.errors import BuildError
from npu_assets.base.files import read_json, write_json
from npu_assets.llm.checkpoint_match import match_checkpoint
from support.toys import write_toy

SCALING = {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4}
CONFIG = {"vocab_size": 384, "rope_theta": 5e5, "rope_scaling": SCALING}


def genie(vocabulary=384, backend=None, **encoding):
    engine = {"backend": {"QnnHtp": backend or {}}, "model": {"positional-encoding": encoding}}
    return {"dialog": {"context": {"n-vocab": vocabulary}, "engine": engine}}


@pytest.fixture
def fault(tmp_path):
    def compare(**stated):
        write_json(tmp_path / "checkpoint/config.json", CONFIG)
        write_json(tmp_path / "checkpoint/tokenizer.json", {"model": {"vocab": {"a": 0, "b": 1}}})
        for name, content in stated.items():
            write_json(tmp_path / f"given/{name}.json", content)
        (tmp_path / "given/a.bin").write_bytes(bytes.fromhex("0000000200000003"))
        folders = {"source": tmp_path / "given", "checkpoint": tmp_path / "checkpoint"}
        try:
            match_checkpoint(**folders, member="", output=tmp_path / "matched.json")
        except BuildError as error:
            return str(error)
        return ""

    return compare


EIGHT = {"rope-scaling": {"rope-type": "llama3", "factor": 8.0}}


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        ({"genie_config": genie(**{"rope-theta": 1e4})}, "rope_theta is 500000.0, but the genie"),
        ({"genie_config": genie(backend={"rope-theta": 1e4})}, "says 10000.0"),
        ({"config": CONFIG | {"rope_scaling": SCALING | {"factor": 8}}}, "factor is 32"),
        ({"genie_config": genie(400)}, "vocab_size is 384"),
        ({"config": CONFIG | {"rope_scaling": None}}, "rope_type is llama3"),
        ({"tokenizer": {"model": {"vocab": {"a": 1, "b": 0}}}}, "the id of the token 'a' is 0"),
    ],
)
def test_a_disagreement_is_named(fault, stated, words):
    assert words in fault(**stated)


@pytest.mark.parametrize(
    "stated",
    [
        {"genie_config": genie(**{"rope-theta": 500000})},
        {"genie_config": genie(**EIGHT)},
        {"genie_config": genie(**{"rope-theta": 1e4}), "config": CONFIG},
        {"genie_config": {"dialog": 7}, "tokenizer": {"model": {"vocab": {"a": 0, "c": 1}}}},
    ],
)
def test_agreement_silence_and_a_wrong_genie_config_beside_a_right_config_pass(fault, stated):
    assert not fault(**stated)


def test_the_build_stops_at_another_models_checkpoint(built, project):
    (project / "given").mkdir()
    for path in (built / "assets/toy").glob("*.bin"):
        (project / "given" / path.name).write_bytes(path.read_bytes())
    theta = read_json(built / "toy/config.json")["rope_theta"]
    write_json(project / "given/genie_config.json", genie(**{"rope-theta": theta}))
    write_toy(project / "other", rope_theta=2 * theta)
    entry = {"source": "binaries", "path": "given", "checkpoint": "other", "chip": "x-elite"}
    project.configure({"m": entry})
    assert "does not match the binaries: rope_theta" in project.fail("assets/m").splitlines()[-1]
