"""Run each graph of a bundle on recorded inputs, and compare its outputs with recorded ones.

It needs the folder npu_runner beside it, and onnxruntime and onnxruntime-qnn.
"""

import sys

from npu_runner.checks import harness, replay

if __name__ == "__main__":
    sys.exit(harness.main(replay.run_checks))
