"""These checks run a language model's bundle in Genie."""

import copy
import re
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from npu_runner.checks.harness import Job
from npu_runner.checks.running_state import check_running_state
from npu_runner.results import Check, judge, skip
from npu_runner.scoring import logits
from npu_runner.sessions import genie, qnn
from npu_runner.sessions.interface import Logits

Config = dict[str, Any]

_FORCED_TOKENS, _SAMPLE_TOKENS = 2, 4
_TIMED_PROMPT, _TIMED_TOKENS, _TIMED_RUNS = 128, 32, 3


def _list_context_configs(bundle: Path, config: Config) -> Iterator[Config]:
    """Yield `config`, then one for each longer context if every context has binaries of its own.

    A short prompt stays on the shortest context, so the others must be loaded alone.
    """
    yield config
    held = {}
    for name in config["dialog"]["engine"]["model"]["binary"]["ctx-bins"]:
        described = (bundle / name).with_suffix(".json").read_text("utf-8")
        held[name] = {int(found) for found in re.findall(r"ar\d+_cl(\d+)_\d+_of_", described)}
    if any(len(contexts) != 1 for contexts in held.values()):
        return
    for context in sorted(set().union(*held.values()))[1:]:
        if context <= config["dialog"]["context"]["size"]:
            dialog = copy.deepcopy(config["dialog"])
            dialog["context"]["size"] = context
            names = [name for name in held if context in held[name]]
            dialog["engine"]["model"]["binary"]["ctx-bins"] = names
            yield {"dialog": dialog}


def _score_once(bundle: Path, config: Config, prompt: genie.Prompt, reply: list[int]) -> Logits:
    session = genie.GenieSession(bundle, config, forcing=True)
    session.append(prompt)
    rows = session.force_reply(reply)
    session.close()
    return rows


def _check_against_twin(bundle: Path, config: Config, recorded: Path, max_kl: float) -> Check:
    twin = logits.TwinRecording.read(recorded)
    wanted = twin.logits[len(twin.prompt) - 1 :]  # Genie shows only a prompt's last row
    kls, faults = [], []
    prompt: genie.Prompt = twin.prompt
    if twin.images:
        prompt = genie.embed_prompt(bundle, twin.prompt, twin.images["places"], twin.images["rows"])
    for each in _list_context_configs(bundle, config):
        got = _score_once(bundle, each, prompt, twin.generated)
        faults += logits.find_logit_faults(got)
        kls.append(float(logits.measure_kl(wanted, got).mean()))
    where = f", in the worst of {len(kls)} contexts" if len(kls) > 1 else ""
    said = f"Through Genie, mean KL from the twin is {max(kls):.4f}{where} (limit {max_kl})."
    if not max(kls) <= max_kl:
        faults.append(said)
    metrics = {"mean_kl": max(kls), "max_kl": max_kl}
    check = judge("genie_agreement", faults, said, metrics=metrics, evidence=True)
    logits.add_float_kl(check, twin, got)
    return check


def _make_plain_tokens(config: Config, count: int) -> list[int]:
    context = config["dialog"]["context"]
    usable = [token for token in range(32, 128) if token not in context["eos-token"]]
    return [usable[number % len(usable)] % context["n-vocab"] for number in range(count)]


def _check_without_twin(bundle: Path, config: Config) -> Check:
    tokens = _make_plain_tokens(config, _SAMPLE_TOKENS)
    rows = _score_once(bundle, config, tokens, tokens[:_FORCED_TOKENS])
    success = "Genie's logits are finite and follow the input. There is no twin to compare with."
    return judge("genie_logits", logits.find_logit_faults(rows), success, evidence=True)


def _check_state(bundle: Path, config: Config, max_kl: float) -> Check:
    sample, eos = (
        _make_plain_tokens(config, _SAMPLE_TOKENS),
        config["dialog"]["context"]["eos-token"],
    )
    with closing(genie.GenieSession(bundle, config, forcing=True)) as session:
        return check_running_state("genie_state", session, sample, eos, max_kl, feeds_eos=True)


def _time_conversation(session: genie.GenieSession, prompt: list[int], reply: list[int]) -> float:
    session.reset()
    started = time.perf_counter()
    session.append(prompt)
    session.force_reply(reply)
    return time.perf_counter() - started


def _check_speed(bundle: Path, config: Config) -> Check:
    """Report the medians of a few conversations, after one that warms the NPU up."""
    room = config["dialog"]["context"]["size"] // 4
    prompt = _make_plain_tokens(config, min(_TIMED_PROMPT, room))
    reply = prompt[: min(_TIMED_TOKENS, room)]
    with closing(genie.GenieSession(bundle, config, forcing=True)) as session:
        runs = [
            (_time_conversation(session, prompt, []), _time_conversation(session, prompt, reply))
            for _ in range(1 + _TIMED_RUNS)
        ]
    first, whole = map(statistics.median, zip(*runs[1:], strict=True))
    rate = len(reply) / max(whole - first, 1e-6)
    row = {"label": "Genie", "first_token_s": first, "tokens_per_s": rate}
    row |= {"prompt_tokens": len(prompt), "prompt_tokens_per_s": len(prompt) / first}
    said = f"Genie: {rate:.1f} tokens/s, the first after {first:.2f} s."
    return judge("genie_speed", [], said, metrics={"speed": [row]})


def run_checks(job: Job) -> Iterator[Check]:
    """Yield the check of a bundle's logits in Genie, and then of its speed if they are right."""
    if not genie.is_installed():
        yield skip("genie_agreement", "This platform's onnxruntime-qnn holds no Genie.")
        return
    if not job.emulator:
        qnn.require_device(emulator=False)  # an x86 machine must not pass for a device
    config = genie.read_config(job.bundle, emulator=job.emulator)
    max_kl = job.settings.get("max_kl", logits.DEFAULT_MAX_KL)
    if job.recorded:
        result = _check_against_twin(job.bundle, config, job.recorded, max_kl)
    else:
        result = _check_without_twin(job.bundle, config)
    yield result
    if genie.has_running_state(config):
        yield _check_state(job.bundle, config, max_kl)
    if job.settings.get("tasks") and not (job.bundle / "genai_config.json").exists():
        yield skip("tasks", "Devices score tasks through GenAI, which `runtimes` leaves out.")
    if result["status"] == "passed" and not job.emulator:
        yield _check_speed(job.bundle, config)
