"""Run a language model's bundle in Genie, and check its results and its speed.

It needs the folder npu_runner beside it, and onnxruntime and onnxruntime-qnn.
"""

import sys

from npu_runner.checks import genie, harness

if __name__ == "__main__":
    sys.exit(harness.main(genie.run_checks))
