"""The smallest job that shows Qualcomm's compiler and metadata reader to work on this host."""

import tempfile
from pathlib import Path

import numpy as np

from npu_assets.base.onnx_graph import Builder
from npu_assets.config.chips import find_chip
from npu_assets.qnn.compiler import compile_graphs
from npu_assets.qnn.inspect import describe
from npu_assets.qnn.metadata import parse_metadata


def compile_trial() -> str:
    """Compile one quantised operator, read the binary back, and return its SDK build id."""
    builder, shape, encoding = Builder("trial"), (1, 8), (np.float32(1 / 256), np.uint8(0))
    real = builder.op("DequantizeLinear", builder.input("x", "uint8", shape), *encoding)
    result = builder.output("y", "uint8", shape)
    builder.op("QuantizeLinear", builder.op("Sigmoid", real), *encoding, out=result)
    with tempfile.TemporaryDirectory() as folder:
        model, binary = Path(folder, "trial.onnx"), Path(folder, "trial.bin")
        builder.save(model)
        compile_graphs([model], find_chip("x-elite"), binary)
        return parse_metadata(describe(binary), binary).build_id
