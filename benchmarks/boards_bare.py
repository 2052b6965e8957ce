"""The same work as a board entry, in one process that calls the tools directly.

usage: boards_bare.py MODEL SAMPLES.npz EMULATED [AXIS=SIZE ...]
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import onnxruntime_qnn as qnn

PROVIDER = "QNNExecutionProvider"
Feed = dict[str, Any]


def on_npu(model: str, **entries: str) -> Any:
    """Open an ONNX Runtime session on the QNN provider."""
    options = ort.SessionOptions()
    for key, value in entries.items():
        options.add_session_config_entry(f"ep.{key}", value)
    settings = {
        "backend_path": qnn.get_qnn_htp_path(),
        "soc_model": "77",
        "vtcm_mb": "8",
        "htp_graph_finalization_optimization_mode": "3",
        "offload_graph_io_quantization": "0",
    }
    devices = [device for device in ort.get_ep_devices() if device.ep_name == PROVIDER]
    options.add_provider_for_devices(devices[:1], settings)
    return ort.InferenceSession(model, options)


def build_onnx(path: str, feeds: list[Feed], emulated: int, sizes: list[str]) -> None:
    """Quantise, compile and run an ONNX model with ONNX Runtime's own tools."""
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize
    from onnxruntime.quantization.execution_providers import qnn as tools
    from onnxruntime.tools.onnx_model_utils import fix_output_shapes, make_dim_param_fixed

    class Reader(CalibrationDataReader):  # type: ignore[misc]
        pending = iter(feeds)

        def get_next(self) -> Feed | None:
            return next(self.pending, None)

    model = onnx.load(path)
    for axis, size in (pair.split("=") for pair in sizes):
        make_dim_param_fixed(model.graph, axis, int(size))
    fix_output_shapes(model)
    onnx.save(model, "static.onnx")
    changed = tools.qnn_preprocess_model("static.onnx", "fused.onnx", fuse_layernorm=True)
    source = "fused.onnx" if changed else "static.onnx"
    types = {"activation_type": QuantType.QUInt16, "weight_type": QuantType.QInt8}
    quantize(
        source, "qdq.onnx", tools.get_qnn_qdq_config(source, Reader(), per_channel=True, **types)
    )
    on_npu("qdq.onnx", context_enable="1", context_embed_mode="0", context_file_path="ctx.onnx")
    if emulated:
        for session in (ort.InferenceSession(path), on_npu("ctx.onnx")):
            for feed in feeds[:emulated]:
                session.run(None, feed)


def build_litert(path: str, feeds: list[Feed], emulated: int) -> None:
    """Quantise, compile and run a LiteRT model with LiteRT's own tools."""
    import ai_edge_litert
    from ai_edge_litert.interpreter import Interpreter

    from npu_assets.boards.litert.tflite import read_tflite
    from npu_assets.qnn.metadata import Graph
    from npu_assets.qnn.wrap import make_plain_wrapper

    litert = Path(ai_edge_litert.__file__).parent
    flags = [f"--model={path}", "--o=npu.tflite", f"--libs={litert}/vendors/qualcomm/compiler"]
    flags += ["--cmd=apply", "--soc_manufacturer=Qualcomm", "--soc_model=QCS9075", "--err=--"]
    libraries = {"LD_LIBRARY_PATH": f"{litert}:{Path(qnn.get_library_path()).parent}"}
    subprocess.run(
        [litert / "tools/apply_plugin_main", *flags], env=os.environ | libraries, check=True
    )
    if emulated:
        (piece,) = read_tflite(Path("npu.tflite")).dispatches
        graph = Graph(name=piece.graph, inputs=piece.inputs, outputs=piece.outputs)
        make_plain_wrapper(graph, piece.binary, "", quantized_io=True).save(Path("ctx.onnx"))
        session, reference = on_npu("ctx.onnx"), Interpreter(path)
        reference.allocate_tensors()
        for feed in feeds[:emulated]:
            reference.set_tensor(reference.get_input_details()[0]["index"], *feed.values())
            reference.invoke()
            session.run(None, feed)


def main(path: str, samples: str, emulated: str, *sizes: str) -> None:
    """Run the benchmark."""
    ort.register_execution_provider_library(PROVIDER, qnn.get_library_path())
    arrays = dict(np.load(samples))
    rows = zip(*arrays.values(), strict=True)
    feeds = [{name: values[None] for name, values in zip(arrays, row, strict=True)} for row in rows]
    if path.endswith(".onnx"):
        build_onnx(path, feeds, int(emulated), list(sizes))
    else:
        build_litert(path, feeds, int(emulated))


if __name__ == "__main__":
    main(*sys.argv[1:])
