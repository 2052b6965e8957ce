"""This check runs the example.py that an ONNX or LiteRT bundle ships with."""

import contextlib
import io
import runpy
import sys
import zipfile
from collections.abc import Sequence

import numpy as np

from npu_runner.checks.board_routes import LABELS, Board
from npu_runner.results import Check, judge, skip
from npu_runner.scoring.outputs import Array
from npu_runner.scoring.recorded import WHOLE
from npu_runner.scoring.score import Score
from npu_runner.sessions.qnn import SHARED_MEMORY

_MIN_SQNR_DB = 40.0


def run_example(board: Board, route: str, mode: str) -> list[Array]:
    """Return what example.py makes of the first recorded sample."""
    model, given = board.get_model(route), board.scratch / "inputs.npz"
    inputs, _ = board.recorded.load_sample(model, WHOLE, 0)
    with zipfile.ZipFile(given, "w") as archive:  # numpy.savez refuses some names
        for tensor, array in zip(model["inputs"], inputs, strict=True):
            with archive.open(f"{tensor['name']}.npy", "w") as file:
                np.save(file, array)
    sys.argv = [str(board.job.bundle / "example.py"), str(given)]
    if not board.is_onnx:
        sys.argv.append(f"--delegate={route}")
    if delegate := board.choose_delegate(route, mode):
        sys.argv.append(f"--library={delegate.library}")
        sys.argv += (f"--option={name}={value}" for name, value in delegate.options.items())
    with contextlib.redirect_stdout(io.StringIO()):
        return list(runpy.run_path(sys.argv[0], run_name="__main__")["outputs"])


def check_example(board: Board, route: str, mode: str, wanted: Sequence[Array]) -> Check:
    """Check that example.py gives the outputs that the route gave for the first sample."""
    uses_shared_memory = board.is_onnx and SHARED_MEMORY in board.manifest["settings"]["runtime"]
    if uses_shared_memory and board.job.emulator:
        return skip("example", "It uses the shared-memory allocator, which needs an NPU.")
    names = [tensor["name"] for tensor in board.get_model(route)["outputs"]]
    score = Score(names, {"min_sqnr_db": _MIN_SQNR_DB})
    try:
        score.add(wanted, run_example(board, route, mode))
        faults = score.judge()[0]
    except Exception as error:  # the runtimes' exceptions share no narrower base
        faults = [str(error).strip()]
    faults = [f"example.py does not give the same results: {fault}." for fault in faults]
    return judge("example", faults, f"example.py gives the same results ({LABELS[route]}).")
