"""This check replays each graph of a bundle, alone, through ONNX Runtime's QNN provider."""

from collections.abc import Iterator

from npu_runner.checks.harness import Job
from npu_runner.results import Check
from npu_runner.scoring.replay import Case, Tensors, replay
from npu_runner.sessions import qnn


def run_checks(job: Job) -> Iterator[Check]:
    """Replay the recorded inputs, and yield the check of the outputs."""
    if not (recorded := job.recorded):
        raise ValueError("Name the folder of recordings with --recorded.")

    def run(case: Case, inputs: Tensors) -> Tensors:
        options = qnn.make_session_options({}, emulator=job.emulator)
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        wrapper = recorded / f"{case['name']}.onnx"
        session = qnn.open_wrapper(wrapper, job.bundle / "replay.onnx", options)
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(names, dict(inputs)), strict=True))

    yield replay(recorded, run)
