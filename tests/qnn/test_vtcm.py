"""The chip table's VTCM, against what the real compiler writes."""

import pytest

from npu_assets.config.chips import all_chips, find_chip
from npu_assets.qnn.compiler import compile_graphs
from npu_assets.qnn.inspect import describe
from npu_assets.qnn.metadata import parse_metadata

SMALL_AND_LARGE = {"778g": 2, "rb3-gen2": 2, "q-6690": 2, "888": 4, "7-gen-4": 4, "q-7790": 4}
SMALL_AND_LARGE |= {"8-elite-extreme-gen-6": 12}


def test_every_chip_has_its_figure():
    unusual = {chip.name: chip.vtcm_mb for chip in all_chips() if chip.vtcm_mb != 8}
    assert unusual == SMALL_AND_LARGE


@pytest.mark.parametrize("name", ["rb3-gen2", "8-elite-extreme-gen-6"])
def test_a_binary_declares_the_chips_vtcm(compiled, tmp_path, name):
    compile_graphs([compiled / "sub.onnx"], find_chip(name), tmp_path / "sub.bin")
    (graph,) = parse_metadata(describe(tmp_path / "sub.bin"), name).graphs
    assert graph.vtcm_mb == SMALL_AND_LARGE[name]
