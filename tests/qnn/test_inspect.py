import json
import platform
import random
import shlex

import pytest

from npu_assets.base.errors import BuildError
from npu_assets.base.files import read_json
from npu_assets.cli import main
from npu_assets.qnn.binary_checks import read_back
from npu_assets.qnn.metadata import read_metadata
from support.projects import outputs_in

TARGET = f"{platform.machine()}-linux-clang"


@pytest.fixture
def inspect(tmp_path, capfd):
    """Run the command. Return the JSON file, or the message if there is none."""

    def run(binary, *options):
        output = tmp_path / "new folder/out.json"
        output.unlink(missing_ok=True)
        words = ["--context_binary", binary, "--json_file", output, *options]
        status = main(["inspect", *map(str, words)])
        said = capfd.readouterr().err
        assert status == (0 if output.exists() else 1)
        assert "Traceback" not in said
        return said.rpartition("error: ")[2] if status else output

    return run


def keys_of(value, path=""):
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in keys_of(item, f"{path}.{name}")}
    return {key for v in value for key in keys_of(v, path)} if isinstance(value, list) else {path}


def test_a_binary_says_what_it_was_compiled_from(compiled, inspect):
    metadata = read_metadata(inspect(compiled / "sub.bin"))
    assert (metadata.soc_model, metadata.hexagon) == (60, 73)
    (graph,) = metadata.graphs
    assert (graph.vtcm_mb, graph.optimization_level) == (8, 3)
    assert {(t.name, t.dtype, t.shape, t.scale, t.zero_point) for t in graph.inputs} == {
        ("z", "uint16", (1, 8), 1 / 256, 30000),
        ("a", "uint16", (1, 8), 1 / 512, 30000),
    }


def test_every_key_is_one_that_the_sdks_utility_writes(compiled, samples):
    real = read_json(samples / "context-json/qwen2.5-7b-qairt-2.45/part2.json")
    assert keys_of(read_json(compiled / "sub.json")) <= keys_of(real)


@pytest.mark.parametrize(
    ("name", "sdk", "hexagon", "dtype"),
    [("simple_model", "v2.25", None, "float32"), ("simple_add_uint16", "v2.33", 75, "uint16")],
)
def test_binaries_of_old_sdks_are_read(samples, inspect, name, sdk, hexagon, dtype):
    metadata = read_metadata(inspect(samples / f"context-binaries/{name}_qualcomm.bin"))
    assert metadata.build_id.startswith(sdk)
    assert (metadata.soc_model, metadata.hexagon) == (None, hexagon)
    assert [tensor.dtype for tensor in metadata.graphs[0].inputs] == [dtype, dtype]


@pytest.mark.parametrize("kept", [0, 40, 1000, 5000, -1])
def test_a_truncated_binary_is_named(compiled, inspect, tmp_path, kept):
    (tmp_path / "cut.bin").write_bytes((compiled / "sub.bin").read_bytes()[:kept])
    assert inspect(tmp_path / "cut.bin").startswith("cut.bin is not a whole QNN context binary")


def test_other_files_are_named(compiled, inspect, tmp_path):
    assert "sub.onnx is not a whole QNN context binary" in inspect(compiled / "sub.onnx")
    assert "is not a file" in inspect(tmp_path)
    assert "absent.bin is not a file" in inspect(tmp_path / "absent.bin")


def test_corrupt_metadata_never_crashes_the_command(compiled, inspect, tmp_path):
    chance, refused = random.Random(0), 0
    for _ in range(12):
        content = bytearray((compiled / "sub.bin").read_bytes())
        for place in chance.sample(range(1200), 6):
            content[place] = chance.randrange(256)
        (tmp_path / "bad.bin").write_bytes(content)
        if isinstance(outcome := inspect(tmp_path / "bad.bin"), str):
            assert outcome.startswith("bad.bin is not a whole")
            refused += 1
    assert refused


def test_a_damaged_list_length_is_not_followed(samples, inspect, tmp_path):
    content = bytearray((samples / "context-binaries/simple_model_qualcomm.bin").read_bytes())
    content[194] = 92
    (tmp_path / "bad.bin").write_bytes(content)
    assert "claims a list of 6,029,313 items" in inspect(tmp_path / "bad.bin")


@pytest.fixture
def sdk(tmp_path):
    """`sdk(script)`: an SDK folder whose utility is a shell script."""

    def make(script):
        utility = tmp_path / f"qairt 2.50/bin/{TARGET}/qnn-context-binary-utility"
        utility.parent.mkdir(parents=True, exist_ok=True)
        utility.write_text(f"#!/bin/sh\n{script}\n")
        utility.chmod(0o755)
        return utility.parents[2]

    return make


def test_the_sdks_utility_is_used_and_its_junk_dropped(compiled, inspect, sdk, tmp_path):
    described = read_json(compiled / "sub.json")
    described["info"]["buildId"] = "from the SDK"
    dirty = json.dumps(described).replace('"graphName"', '"startOpIndex": 1763730792, "graphName"')
    root = sdk(
        '[ "$1 $3" = "--context_binary --json_file" ] && [ -f "$2" ] || exit 2\n'
        f'case "$LD_LIBRARY_PATH" in *"qairt 2.50/lib/{TARGET}"*) ;; *) exit 3;; esac\n'
        f'printf %s {shlex.quote(dirty)} > "$4"'
    )
    assert read_json(inspect(compiled / "sub.bin", "--qnn_sdk_root", root)) == described


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (
            'echo "$0: error while loading shared libraries: libc++.so.1: cannot open shared'
            ' object file: No such file or directory" >&2; exit 127',
            "needs libc++.so.1, which this host lacks. Install LLVM's C++ library",
        ),
        ("echo Failed to get binary info; exit 1", "exit status 1: Failed to get binary info"),
        ("kill -SEGV $$", "cannot read sub.bin: it crashed"),
        ("true", "wrote nothing"),
    ],
)
def test_a_failure_of_the_utility_is_explained(compiled, inspect, sdk, script, words):
    assert words in inspect(compiled / "sub.bin", "--qnn_sdk_root", sdk(script))


def test_the_structure_level_turns_to_the_sdk_for_a_binary_it_cannot_read(compiled, sdk, tmp_path):
    (tmp_path / "newer.bin").write_bytes(b"a format that is not known yet")
    with pytest.raises(BuildError, match="not a whole QNN context binary"):
        read_back(tmp_path, ["newer.bin"])
    root = sdk(f'cp {shlex.quote(str(compiled / "sub.json"))} "$4"')
    found = read_back(tmp_path, ["newer.bin"], root)
    assert found["newer.bin"].graphs == read_back(compiled, ["sub.bin"])["sub.bin"].graphs


def test_qnn_sdk_root_reaches_the_workflow(sdk, project):
    def inspection(root):
        project.configure({}, qnn_sdk_root=root and str(root))
        return project.build("-n", "assets/qwen3_4b")

    outputs = [inspection(sdk("true")), inspection(sdk("false")), inspection(None)]
    assert f"{TARGET}/qnn-context-binary-utility" in outputs[0]
    assert len({outputs_in(output)["inspect"][0] for output in outputs}) == 3
    project.configure({}, qnn_sdk_root=str(project.folder))
    assert "which has no bin/" in project.fail("-n", "assets/qwen3_4b")
