"""Run an ONNX or LiteRT bundle by each route asked for, and check its results and its speed.

It needs the folder npu_runner beside it, and onnxruntime and onnxruntime-qnn. LiteRT's delegates
need ai-edge-litert too.
"""

import sys

from npu_runner.checks import board, harness

if __name__ == "__main__":
    sys.exit(harness.main(board.run_checks))
