import onnx
import pytest

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.bundle.results import read_checks
from npu_assets.config.chips import find_chip
from npu_assets.qnn.compiler import compile_graphs
from npu_assets.qnn.ddr_traffic import read_traffic
from npu_assets.validate import ddr_traffic


def test_figures_are_kept_and_only_warnings_shown():
    names = ("spill", "fill", "write_total", "read_total")
    log = [b"[V:onnxruntime:, x] %s_bytes=%d\n" % (n.encode(), i) for i, n in enumerate(names * 2)]
    log[1:1] = [b"more of the same\n", b"[W:onnxruntime:, x] look\n", b"at this\n"]
    first, second = read_traffic(log, (shown := []).append)
    assert (first, second["read"]) == ({"spill": 0, "fill": 1, "write": 2, "read": 3}, 7)
    assert shown == log[2:4]


@pytest.mark.parametrize("wanted", [False, True])
def test_the_compilers_reason_for_a_refusal_is_shown(wanted, tmp_path, capfd):
    text = """<ir_version: 10, opset_import: ["": 21]>
        deep (float[2,2,2,2,2,2,2,2] x) => (float[2,2,2,2,2,2,2,2] y) { y = Softmax(x) }"""
    onnx.save(onnx.parser.parse_model(text), model := tmp_path / "deep.onnx")
    with pytest.raises(BuildError, match="messages are in the log"):
        compile_graphs([model], find_chip("x-elite"), tmp_path / "deep.bin", traffic=wanted)
    assert "incorrect Rank 8" in capfd.readouterr().err


def test_the_real_compiler_reads_about_the_weights_and_the_cache(built):
    [check] = (check for check in built.report("toy")["checks"] if check["name"] == "traffic")
    tokens = [graph for graph in check["metrics"]["graphs"] if graph["window"] == 1]
    assert [graph["graph"] for graph in tokens] == [f"token_{n}_of_3" for n in (1, 2, 3)]
    assert all(graph["needed"] < graph["read"] < 20 * graph["needed"] for graph in tokens[1:])
    assert check["metrics"]["token_read_bytes"] == sum(graph["read"] for graph in tokens)
    assert 8 < check["metrics"]["bits_per_weight"] < 10


def test_a_graph_that_spills_is_a_warning(tmp_path):
    graph = {"graph": "token_2_of_3", "window": 1, "context": 64, "needed": 100e6}
    files.write_json(tmp_path / "layers.json", {"layers": [{"bits_per_weight": 4.4}]})
    for read, status in ((115e6, "passed"), (160e6, "warning")):
        files.write_json(tmp_path / "traffic.json", {"graphs": [graph | {"read": read}]})
        ddr_traffic.check(parts=[tmp_path], quantized=tmp_path, bits=4.5, output=tmp_path / "out")
        [check] = read_checks(tmp_path / "out")
        assert check.status == status
    assert "token_2_of_3 reads 160 MB at context 64, for 100 MB" in check.detail
