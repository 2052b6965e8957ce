"""On a device with no Python, this host runs one graph at a time and judges the outputs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npu_assets.base.errors import BuildError
from npu_assets.bundle.manifest import read_manifest
from npu_assets.devices.cases import RunGraph, Tensors
from npu_assets.devices.check_scripts import Run
from npu_assets.devices.graph_chain import PROMPT, run_graph_chain
from npu_assets.devices.job import Job
from npu_assets.llm.divergence import kl_divergence
from npu_assets.qnn.metadata import Graph
from npu_assets.qnn.ports import assign_role
from npu_assets.runtimes.genai.tokenizer import GenaiTokenizer
from npu_runner.results import Check, judge, skip
from npu_runner.scoring.logits import find_logit_faults
from npu_runner.scoring.replay import replay

_MAX_KL = 0.25


def _check_chained(bundle: Path, run: RunGraph) -> Check:
    """Check a language model with no recording: each part gets the device's own last outputs."""
    rows = []
    for case in run_graph_chain(
        bundle, lambda stage, inputs: run(stage.name, stage.binary, stage.graph, inputs)
    ):
        for port in map(assign_role, case.graph.outputs):
            if port.role == "logits":
                stored = case.outputs[port.name][0].astype(np.float32)
                rows.append((stored - port.zero_point) * (port.scale or 1))
    prompt, token = rows
    faults = find_logit_faults(np.concatenate(rows))
    repeated = 0 if read_manifest(bundle).model.get("running_state") else -1
    kl = float(kl_divergence(prompt[repeated], token[-1]))
    found = f"The prompt and token graphs differ by KL {kl:.4f} on one token (limit {_MAX_KL})."
    if not faults and not kl <= _MAX_KL:
        faults = [found]
    sample = {"prompt": PROMPT, "reply": GenaiTokenizer(bundle).decode([int(token.argmax())])}
    return judge(
        "replay",
        faults,
        f"Every graph ran. {found} There is no twin to compare them with.",
        metrics={"kl": kl, "samples": [sample]},
        evidence=True,
    )


def replay_graphs(job: Job, run: RunGraph, speed: Sequence[Mapping[str, Any]] = ()) -> Run:
    """Run the job's graphs one by one through `run`, and judge their outputs.

    `run` may add a row to `speed` for each graph that it times.
    """

    def run_case(case: Mapping[str, Any], inputs: Tensors) -> Tensors:
        return run(case["name"], case["binary"], Graph.model_validate(case["graph"]), inputs)

    if job.replay:
        found = replay(job.replay, run_case)
    elif job.manifest.kind == "llm":
        found = _check_chained(job.bundle, run)
    else:
        raise BuildError(
            "This bundle has no graph to replay. Use a `local`, `ssh` or `kit` device."
        )
    checks = [found]
    reason = "This device runs single graphs only, so the model as a whole was not {}."
    if job.manifest.kind == "llm":
        checks.append(skip("answers", reason.format("run")))
    if speed and found["status"] == "passed":
        said = f"{len(speed)} graphs were timed one by one, without the work between them."
        checks.append(judge("speed", [], said, metrics={"speed": list(speed)}))
    else:
        checks.append(skip("speed", reason.format("timed")))
    return Run.model_validate({"checks": checks})
