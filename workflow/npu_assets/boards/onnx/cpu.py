"""This module runs an ONNX model on the CPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnxruntime

from npu_assets.base.errors import BuildError
from npu_assets.base.ort_messages import format_ort_error
from npu_assets.boards.interface import Array


def open_cpu_session(path: Path, options: Any = None) -> Any:
    """Open an ONNX Runtime session on the CPU.

    By default the graph runs as it is written, on one thread, so that results repeat.
    """
    if options is None:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        return onnxruntime.InferenceSession(
            path, options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base
        print(error)
        raise BuildError(
            f"ONNX Runtime cannot load the model: {format_ort_error(error)}. Check `shapes`, or"
            " export it again."
        ) from None


def run_session(session: Any, sample: Sequence[Array], *, is_random: bool = False) -> list[Array]:
    """Run the session on one sample, and turn a failure into an error that names a remedy."""
    feed = {value.name: array for value, array in zip(session.get_inputs(), sample, strict=True)}
    try:
        return list(session.run(None, feed))
    except Exception as error:  # as above
        print(error)
        what, remedy = "a sample", "Check the data and `shapes`."
        if is_random:
            what, remedy = "made-up inputs", "Check `shapes`, or give samples as `validation.data`."
        raise BuildError(
            f"The model fails on {what}: {format_ort_error(error)}. {remedy}"
        ) from None
