"""`npu-assets wrap`, against the script that it replaces and where that script fails."""

import json
import platform
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from npu_assets.cli import main
from npu_assets.qnn.binary_checks import find_wrapper_faults
from support.hub_exports import document, flattened, graph, tensor

UPSTREAM = Path(onnxruntime.__file__).parent / "tools/qnn/gen_qnn_ctx_onnx_model.py"
FLAGS = [
    [],
    ["--quantized_IO"],
    ["--disable_embed_mode"],
    ["--quantized_IO", "--disable_embed_mode"],
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bins").mkdir()
    Path("bins/x.bin").write_bytes(b"\0\xffcontext")


def describe(kind="UFIXED_POINT_16", names=("g",), offset=-7):
    ends = [[tensor(name, kind, (1, 4), 0.5, offset)] for name in ("in", "out")]
    Path("bins/x.json").write_text(json.dumps(document([graph(name, *ends) for name in names])))


def taken():
    """The models that were written, by path. They are deleted."""
    models = {str(path): onnx.load(path) for path in sorted(Path().rglob("*.onnx"))}
    for path in models:
        Path(path).unlink()
    return models


def wrap(*flags, binary="bins/x.bin", described="bins/x.json"):
    assert main(["wrap", "-b", str(binary), "-q", str(described), *flags]) == 0
    return taken()


def context_of(model):
    (node,) = (node for node in model.graph.node if node.op_type == "EPContext")
    return node, {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}


def essentials(model):
    node, attributes = context_of(model)
    return {
        "interface": [*model.graph.input, *model.graph.output],
        "nodes": [(n.op_type, n.domain, set(n.input), set(n.output)) for n in model.graph.node],
        "context": (node.name, attributes),
        "constants": {
            c.name: onnx.numpy_helper.to_array(c).tobytes() for c in model.graph.initializer
        },
    }


def assert_like_upstream(flags, described, monkeypatch):
    ours = wrap(*flags, described=described)
    monkeypatch.setattr(sys, "argv", ["upstream", "-b", "bins/x.bin", "-q", described, *flags])
    runpy.run_path(str(UPSTREAM), run_name="__main__")
    theirs = taken()
    assert theirs
    assert {n: essentials(m) for n, m in ours.items()} == {
        n: essentials(m) for n, m in theirs.items()
    }


@pytest.mark.parametrize("flags", FLAGS)
@pytest.mark.parametrize("kind", ["UFIXED_POINT_8", "UFIXED_POINT_32", "FLOAT_16"])
def test_names_and_graphs_are_the_upstream_scripts(flags, kind, monkeypatch):
    describe(kind, names=("prompt", "token"))
    assert_like_upstream(flags, "bins/x.json", monkeypatch)


@pytest.mark.parametrize("flags", FLAGS)
def test_a_converters_json_gives_the_upstream_wrapper(samples, flags, monkeypatch):
    shutil.copy(samples / "model-net/resnet18_int8_net.json", ".")
    assert_like_upstream(flags, "resnet18_int8_net.json", monkeypatch)


def test_many_inputs_come_in_the_order_of_their_ids():
    inputs = [tensor(name, "INT_32", (1,)) for name in "cab"]
    described = document([graph("g", inputs, [tensor(name, "INT_32", (1,)) for name in "zy"])])
    inputs.reverse()
    Path("bins/x.json").write_text(json.dumps(described))
    (model,) = wrap().values()
    assert [value.name for value in (*model.graph.input, *model.graph.output)] == list("cabzy")


def test_every_graph_of_a_real_export_is_wrapped(samples):
    for described in (samples / "context-json/qwen2.5-7b-qairt-2.45").glob("*.json"):
        assert main(["wrap", "-b", "bins/x.bin", "-q", str(described)]) == 0
    assert len(wrappers := list(Path().glob("*_of_6_qnn_ctx_fp32_io.onnx"))) == 12
    assert [fault for path in wrappers for fault in find_wrapper_faults(path, {})] == []


def test_the_versions_are_old_enough_for_released_runtimes():
    describe()
    (model,) = wrap().values()
    assert model.ir_version == 10
    assert {o.domain: o.version for o in model.opset_import} == {"": 21, "com.microsoft": 1}


def test_signed_fixed_point_gets_its_type():
    describe("SFIXED_POINT_16", offset=7)
    (model,) = wrap("--quantized_IO").values()
    assert model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.INT16
    (model,) = wrap().values()
    assert essentials(model)["constants"]["in_zp"] == np.int16(-7).tobytes()


@pytest.mark.parametrize("binary", ["{}/bins/x.bin", "bins/../bins/x.bin"])
def test_a_path_that_the_provider_refuses_becomes_a_bare_name(binary, capsys):
    describe()
    (model,) = wrap("--disable_embed_mode", binary=binary.format(Path.cwd())).values()
    assert context_of(model)[1]["ep_cache_context"] == b"x.bin"
    assert "the wrappers look for x.bin" in capsys.readouterr().err


def test_the_flat_layout_gives_the_same_wrapper():
    describe()
    Path("flat.json").write_text(json.dumps(flattened(json.loads(Path("bins/x.json").read_text()))))
    assert wrap(described="flat.json") == wrap() != {}


def test_output_dir_takes_the_wrappers_whatever_the_graphs_are_called(capsys):
    describe(names=("../up", "/root"))
    models = wrap("--output-dir", "bins", "--quantized_IO", "--disable_embed_mode")
    assert list(models) == ["bins/.._up_qnn_ctx.onnx", "bins/_root_qnn_ctx.onnx"]
    assert [context_of(model)[0].name for model in models.values()] == ["../up", "/root"]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("binary", "described", "words"),
    [
        ("bins/x.bin", "other.json", "other.json is not usable context-binary metadata"),
        ("bins/x.bin", "absent.json", "Cannot read absent.json"),
        ("absent.bin", "bins/x.json", "absent.bin: No such file"),
        ("bins/x.bin", "bins/x.json", "would get one file name"),
    ],
)
def test_bad_input_fails_and_writes_nothing(binary, described, words, capsys):
    describe(names=("a/b", "a_b"))
    Path("other.json").write_text('{"model": {}}')
    assert main(["wrap", "-b", binary, "-q", described]) == 1
    assert words in capsys.readouterr().err
    assert not taken()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator needs x86-64")
@pytest.mark.parametrize("flags", [[], ["--disable_embed_mode"]])
def test_a_wrapper_runs_on_the_emulator(compiled, flags, project):
    shutil.copy(compiled / "sub.bin", "bins")
    assert main(["wrap", "-b", "bins/sub.bin", "-q", str(compiled / "sub.json"), *flags]) == 0
    (wrapper,) = Path.cwd().glob("*.onnx")
    program = (
        "import sys, numpy, onnxruntime; from npu_assets.qnn.provider import session_options\n"
        "session = onnxruntime.InferenceSession(sys.argv[1], session_options({}, {}))\n"
        "z = numpy.arange(8, dtype='float32')[None]\n"
        "print('got', session.run(None, {'z_dq': z, 'a_dq': 3 * z})[0].round(1).tolist())"
    )
    output = project.run([sys.executable, "-c", program, wrapper]).stdout
    assert f"got {[[float(-2 * i) for i in range(8)]]}" in output
