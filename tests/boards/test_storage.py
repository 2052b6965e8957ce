"""What onnx-ir would drop, refuse or reorder on the way from a file and back."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from npu_assets.base.errors import BuildError
from npu_assets.base.migrations import EarlierCompile
from npu_assets.base.onnx_graph import Builder
from npu_assets.boards.onnx import storage
from npu_assets.boards.onnx.cpu import open_cpu_session
from npu_assets.boards.onnx.hub_compile import compile_model
from npu_assets.boards.onnx.model_file import read_model
from npu_assets.boards.onnx.prepare import prepare
from npu_assets.boards.onnx.source import Source
from npu_assets.boards.sample_split import CalibrationSettings
from npu_assets.config.chips import find_chip
from support.board_rig import IMAGE, normal, write_cnn


@pytest.mark.parametrize("indices", [[1, 6], [[0, 1], [1, 2]]])
@pytest.mark.parametrize("is_node", [False, True])
def test_sparse_weights_keep_their_values(tmp_path, indices, is_node):
    net = Builder("net")
    parts = (numpy_helper.from_array(a, "w") for a in (np.float32([2, 3]), np.array(indices)))
    sparse = helper.make_sparse_tensor(*parts, [2, 4])
    if is_node:
        net.op("Constant", out="w", sparse_value=sparse)
    else:
        net.graph.sparse_initializer.append(sparse)
    net.op("MatMul", net.input("x", "float32", [1, 2]), "w", out=net.output("y", "float32", None))
    net.save(tmp_path / "net.onnx")
    session = Source("net.onnx", {}).load(tmp_path, tmp_path)[1]
    assert session.run(None, {"x": np.float32([[1, 10]])})[0].tolist() == [[0, 2, 30, 0]]


@pytest.mark.parametrize(
    ("nodes", "fault"),
    [
        ("a = Add(x, y) y = Neg(a)", "not valid ONNX: Graph contains a cycle"),
        ("y = Neg(x) y = Abs(x)", "not valid ONNX: Output 'y' is redeclared"),
        ("y = Add(x, missing)", "cannot load the model.*missing"),
    ],
)
def test_a_broken_graph_is_refused_with_its_cause(tmp_path, nodes, fault):
    text = f'<ir_version: 10, opset_import: ["": 21]> g (float[1] x) => (float[1] y) {{{nodes}}}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "net.onnx")
    with pytest.raises(BuildError, match=fault):
        Source("net.onnx", {}).load(tmp_path, tmp_path)


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_weights_may_be_a_link_into_a_cache(tmp_path, link):
    (folder := tmp_path / "model").mkdir()
    write_cnn(folder / "net.onnx", external=True)
    feed = {"image": normal(1, *IMAGE)}
    right = open_cpu_session(folder / "net.onnx").run(None, feed)
    blob = (folder / "weights.bin").rename(tmp_path / "blob")
    getattr(folder / "weights.bin", link)(blob)
    storage.save_model(read_model(folder / "net.onnx").model, tmp_path / "inline.onnx")
    assert np.array_equal(open_cpu_session(tmp_path / "inline.onnx").run(None, feed), right)


def test_a_model_that_is_only_serialised_differently_is_not_sent_to_ai_hub_again(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    earlier = []
    for name, seed in (("damaged", 0), ("other", 1), ("same", 0)):
        (result := tmp_path / f"{name} result").mkdir()
        (result / "model.bin").write_text(name)
        (tmp_path / name).mkdir()
        write_cnn(tmp_path / name / "model.onnx", seed=seed)
        earlier.append(EarlierCompile(tmp_path / name, None, result))
    (tmp_path / "damaged/model.onnx").write_bytes(b"\xff" * 9)
    model = onnx.load("same/model.onnx")
    model.graph.node[0].doc_string = ""
    (prepared := tmp_path / "prepared").mkdir()
    onnx.save(model, prepared / "model.onnx")
    assert (prepared / "model.onnx").read_bytes() != (tmp_path / "same/model.onnx").read_bytes()
    given = {"chip": find_chip("rb3-gen2"), "options": "", "name": "net", "earlier": earlier}
    compile_model(prepared=prepared, output=tmp_path / "out", **given)
    assert (tmp_path / "out/model.bin").read_text() == "same"


def prepare_changed(folder, precision, change):
    """Prepare the small CNN after `change` has edited its protobuf, and return the result."""
    folder.mkdir()
    write_cnn(folder / "net.onnx")
    model = onnx.load(folder / "net.onnx")
    change(model)
    onnx.save(model, folder / "net.onnx")
    np.savez(folder / "samples.npz", image=normal(4, *IMAGE))
    prepare(
        folder=folder,
        source=Source("net.onnx", {"batch": 1}),
        precision=precision,
        calibrating=CalibrationSettings(folder / "samples.npz"),
        output=folder / "prepared",
    )
    [path] = (folder / "prepared").glob("*.onnx")
    return path


@pytest.mark.parametrize("precision", ["fp16", "w8a16"])
def test_denotations_do_not_change_what_is_sent_to_ai_hub(tmp_path, precision):
    def denote(model):
        model.graph.output[0].type.denotation = "TENSOR"

    def clear(model):
        model.graph.input[0].type.ClearField("denotation")

    denoted = prepare_changed(tmp_path / "denoted", precision, denote)
    plain = prepare_changed(tmp_path / "plain", precision, clear)
    assert denoted.read_bytes() == plain.read_bytes()


@pytest.mark.parametrize("precision", ["fp16", "w8a16"])
def test_the_standard_domain_may_be_spelled_out(tmp_path, precision):
    def spell_out(model):
        model.opset_import[0].domain = "ai.onnx"

    spelled = prepare_changed(tmp_path / "spelled", precision, spell_out)
    plain = prepare_changed(tmp_path / "plain", precision, lambda model: None)
    feed = {"image": normal(1, *IMAGE)}
    found, right = (open_cpu_session(path).run(None, feed) for path in (spelled, plain))
    assert np.array_equal(found, right)


def test_an_input_that_is_an_output_too_is_refused_before_it_is_quantised(tmp_path):
    def pass_through(model):
        model.graph.output.append(model.graph.input[0])

    with pytest.raises(BuildError, match="'image' is both an input and an output"):
        prepare_changed(tmp_path / "net", "w8a16", pass_through)
