import numpy as np
import pytest

from npu_assets.base.onnx_graph import Builder
from npu_assets.config.chips import find_chip
from npu_assets.qnn.compiler import compile_graphs
from npu_assets.qnn.inspect import inspect


@pytest.fixture(scope="session")
def compiled(once):
    """A folder with sub.bin, which the real compiler made of `z - a`, and its sub.json."""

    def make(folder):
        builder, shape = Builder("sub"), (1, 8)
        z, a = (
            builder.op(
                "DequantizeLinear",
                builder.input(name, "uint16", shape),
                np.float32(scale),
                np.uint16(30000),
            )
            for name, scale in (("z", 1 / 256), ("a", 1 / 512))
        )
        result = builder.output("difference", "uint16", shape)
        encoding = np.float32(1 / 128), np.uint16(32768)
        builder.op("QuantizeLinear", builder.op("Sub", z, a), *encoding, out=result)
        builder.save(folder / "sub.onnx")
        compile_graphs([folder / "sub.onnx"], find_chip("x-elite"), folder / "sub.bin")
        inspect(binary=folder / "sub.bin", output=folder / "sub.json")

    return once("sub", make)
