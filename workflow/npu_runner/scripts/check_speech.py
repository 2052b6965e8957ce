"""Run a Whisper's bundle in ONNX Runtime GenAI, and check its results and its speed.

It needs the folder npu_runner beside it, and onnxruntime, onnxruntime-qnn and onnxruntime-genai.
"""

import sys
from collections.abc import Iterator

from npu_runner.checks import harness
from npu_runner.results import Check


def _run_checks(job: harness.Job) -> Iterator[Check]:
    from npu_runner.checks import speech  # here, a GenAI that does not load is a failed check

    return speech.run_checks(job)


if __name__ == "__main__":
    sys.exit(harness.main(_run_checks))
