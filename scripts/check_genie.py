"""Run a language model's bundle in Genie, and check its results and its speed.

It needs genie_dialog.py, and check_llm.py with what that needs, beside it.
"""

import copy
import json
import re
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import device_support as support
import genie_dialog as genie
import numpy as np
from check_llm import beside_float, log_softmax, logit_faults
from device_support import Check, Job, judged, not_run

_FORCED_TOKENS, _SAMPLE_TOKENS = 2, 4
_TIMED_PROMPT, _TIMED_TOKENS, _TIMED_RUNS = 128, 32, 3


def _each_context(job: Job, config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A short prompt stays on the shortest, so the others run alone where their files are apart."""
    yield config
    held = {}
    for name in config["dialog"]["engine"]["model"]["binary"]["ctx-bins"]:
        described = (job.bundle / name).with_suffix(".json").read_text("utf-8")
        held[name] = {int(found) for found in re.findall(r"ar\d+_cl(\d+)_\d+_of_", described)}
    if all(len(contexts) == 1 for contexts in held.values()):
        for context in sorted(set().union(*held.values()))[1:]:
            if context <= config["dialog"]["context"]["size"]:
                dialog = copy.deepcopy(config["dialog"])
                dialog["context"]["size"] = context
                names = [name for name in held if context in held[name]]
                dialog["engine"]["model"]["binary"]["ctx-bins"] = names
                yield {"dialog": dialog}


def _score(job: Job, config: dict[str, Any], prompt: list[int], forced: list[int]) -> genie.Logits:
    dialog = genie.Dialog(job.bundle, config, forcing=True)
    rows = dialog.score(prompt, forced)
    dialog.close()
    return rows


def _against_twin(job: Job, config: dict[str, Any]) -> Check:
    """Genie shows the logits of a prompt's last token only."""
    assert job.recorded
    tokens, limit = (
        json.loads((job.recorded / "expected.json").read_bytes()),
        job.settings["max_kl"],
    )
    twin = log_softmax(np.load(job.recorded / "logits.npy")[len(tokens["prompt"]) - 1 :])
    found, faults = [], []
    for each in _each_context(job, config):
        rows = _score(job, each, tokens["prompt"], tokens["generated"])
        faults += logit_faults(rows)
        found.append(float((np.exp(twin) * (twin - log_softmax(rows))).sum(axis=1).mean()))
    worst = f", in the worst of {len(found)} contexts" * (len(found) > 1)
    said = f"Through Genie, mean KL from the twin is {max(found):.4f}{worst} (limit {limit})."
    faults += [] if max(found) <= limit else [said]
    metrics = {"mean_kl": max(found), "max_kl": limit}
    check = judged("genie_agreement", faults, said, metrics=metrics, evidence=True)
    return beside_float(check, job.recorded, rows)


def _plain_tokens(config: dict[str, Any], count: int) -> list[int]:
    context = config["dialog"]["context"]
    usable = [token for token in range(32, 128) if token not in context["eos-token"]]
    return [usable[number % len(usable)] % context["n-vocab"] for number in range(count)]


def _without_twin(job: Job, config: dict[str, Any]) -> Check:
    tokens = _plain_tokens(config, _SAMPLE_TOKENS)
    rows = _score(job, config, tokens, tokens[:_FORCED_TOKENS])
    success = "Genie's logits are finite and follow the input. There is no twin to compare with."
    return judged("genie_logits", logit_faults(rows), success, evidence=True)


def _speed(job: Job, config: dict[str, Any]) -> Check:
    """Medians of a few conversations, after one that warms the NPU up."""
    room = config["dialog"]["context"]["size"] // 4
    prompt = _plain_tokens(config, min(_TIMED_PROMPT, room))
    forced = prompt[: min(_TIMED_TOKENS, room)]
    dialog = genie.Dialog(job.bundle, config, forcing=True)

    def seconds(tokens: list[int]) -> float:
        dialog.reset()
        started = time.perf_counter()
        dialog.score(prompt, tokens)
        return time.perf_counter() - started

    runs = [(seconds([]), seconds(forced)) for _ in range(1 + _TIMED_RUNS)][1:]
    first, whole = map(statistics.median, zip(*runs, strict=True))
    rate = len(forced) / max(whole - first, 1e-6)
    row = {"label": "Genie", "first_token_s": first, "tokens_per_s": rate}
    row |= {"prompt_tokens": len(prompt), "prompt_tokens_per_s": len(prompt) / first}
    said = f"Genie: {rate:.1f} tokens/s, the first after {first:.2f} s."
    return judged("genie_speed", [], said, metrics={"speed": [row]})


def checks(job: Job) -> Iterator[Check]:
    """Yield the checks of a bundle that runs through Genie."""
    if not genie.is_installed():
        yield not_run("genie_agreement", "This platform's onnxruntime-qnn holds no Genie.")
        return
    if not job.emulator:
        support.qnn_device(job)  # an x86 machine must not pass for a device
    job.settings.setdefault("max_kl", 0.02)
    config = genie.read_config(job.bundle, emulator=job.emulator)
    yield (result := (_against_twin if job.recorded else _without_twin)(job, config))
    if job.settings.get("tasks") and not (job.bundle / "genai_config.json").exists():
        yield not_run("tasks", "Devices score tasks through GenAI, which `runtimes` leaves out.")
    if result["status"] == "passed" and not job.emulator:
        yield _speed(job, config)


if __name__ == "__main__":
    sys.exit(support.main(checks))
