"""These checks run a language model's bundle in ONNX Runtime GenAI."""

import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from npu_runner import sensors
from npu_runner.checks.harness import NOT_TIMED, Job
from npu_runner.checks.running_state import check_running_state
from npu_runner.constraint import Constraint
from npu_runner.results import Check, judge, skip
from npu_runner.scoring import logits, tasks
from npu_runner.sessions import genai_config, qnn
from npu_runner.sessions.genai import GenaiSession, Images, Model, StockTokenizer, register_provider
from npu_runner.sessions.interface import Logits, score_reply

_SAMPLE_PROMPT = "What is the capital of France?"
_SAMPLE_TOKENS, _EMULATED_SAMPLE_TOKENS = 32, 2
_FORCED_TOKENS, _TURN_TOKENS = 2, 7
_TIMED_PROMPT, _TIMED_TOKENS, _TIMED_RUNS = 128, 32, 3


@contextmanager
def _open_session(folder: Path) -> Iterator[GenaiSession]:
    pipeline = genai_config.parse_pipeline(genai_config.read_config(folder))
    with closing(Model(folder, pipeline)) as model, closing(model.start()) as session:
        yield session


def _force_likeliest(session: GenaiSession, row: Logits) -> Logits:
    """Force the best token of `row` that does not end the reply, and return the next logits."""
    open_ended = row.copy()
    open_ended[session.model.eos] = -np.inf
    session.force(int(open_ended.argmax()))
    return session.logits()


def _generate_reply(
    session: GenaiSession,
    tokenizer: StockTokenizer,
    prompt: Sequence[int],
    max_tokens: int,
    stop_at: str | None = None,
    constraint: Constraint | None = None,
) -> list[str]:
    """Return the text of each token of the reply, which ends early once it holds `stop_at`."""
    session.reset(constraint)
    session.append(prompt[-(session.model.capacity - 1) :])
    stream, pieces = tokenizer.create_stream(), []
    for token in session.generate(max_tokens):
        pieces.append(stream.decode(token))
        if stop_at and stop_at.casefold() in "".join(pieces).casefold():
            break
    return pieces


def _check_against_twin(session: GenaiSession, recorded: Path, max_kl: float) -> Check:
    twin = logits.TwinRecording.read(recorded)
    if twin.images:
        session.set_images(Images(**twin.images))
    rows = list(session.score(twin.prompt))
    for token in twin.generated:
        session.force(token)
        rows.append(session.logits())
    first = twin.first_judged
    got = np.stack(rows[first:])
    check = logits.judge_agreement(twin.logits[first:], got, len(twin.prompt) - first, max_kl)
    logits.add_float_kl(check, twin, got)
    return check


def _check_without_twin(session: GenaiSession, sample: Sequence[int]) -> Check:
    room = min(session.model.window, session.model.capacity - _FORCED_TOKENS - 1)
    rows = list(session.score(sample[-room:]))
    for _ in range(_FORCED_TOKENS):
        rows.append(_force_likeliest(session, rows[-1]))
    success = "The logits are finite and follow the input. There is no twin to compare them with."
    return judge("logits", logits.find_logit_faults(np.stack(rows)), success, evidence=True)


def _check_answers(session: GenaiSession, tokenizer: StockTokenizer, job: Job) -> Check:
    length = _EMULATED_SAMPLE_TOKENS if job.emulator else _SAMPLE_TOKENS
    asked = job.settings.get("answers")
    faults, samples = [], []
    for answer in asked or [{"prompt": _SAMPLE_PROMPT, "contains": "", "max_tokens": length}]:
        prompt, wanted = answer["prompt"], answer["contains"]
        tokens, stop_at = tokenizer.encode_question(prompt), wanted if job.emulator else None
        pieces = _generate_reply(session, tokenizer, tokens, answer["max_tokens"], stop_at)
        text = "".join(pieces)
        samples.append({"prompt": prompt, "reply": text})
        if not pieces:
            faults.append(f"The reply to {prompt!r} is empty.")
        elif wanted.casefold() not in text.casefold():
            faults.append(f"The reply to {prompt!r} lacks {wanted!r}: {text!r}.")
    success = "Each reply holds its expected text." if asked else "The sample reply is not empty."
    return judge("answers", faults, success, metrics={"samples": samples})


def _check_tasks(session: GenaiSession, tokenizer: StockTokenizer, job: Job) -> Check:
    def answer(case: tasks.Case) -> str:
        if "choices" in case:
            return tasks.pick_choice(case, partial(score_reply, session))
        asked, constraint = (case["tokens"], case["max_tokens"]), tasks.read_constraint(case)
        return "".join(_generate_reply(session, tokenizer, *asked, constraint=constraint))

    cases = job.settings["tasks"]
    return tasks.judge_answers(cases, list(map(answer, cases)), job.settings.get("max_task_drop"))


def _check_second_turn(session: GenaiSession, sample: Sequence[int], max_kl: float) -> Check:
    """Feed the same tokens as one prompt, and as a prompt, a reply and another prompt."""
    usable = [token for token in sample if token not in session.model.eos]
    tokens = (usable * _TURN_TOKENS)[:_TURN_TOKENS]
    [at_once] = score_reply(session, tokens, [])
    score_reply(session, tokens[:3], tokens[3:4])
    try:
        session.append(tokens[4:])
    except RuntimeError as error:
        if "Continuous decoding is not supported" not in str(error):
            raise
        return skip(
            "second_turn",
            "GenAI refuses a second turn, as it does with enable_htp_shared_memory_allocator."
            " Make a new generator for each turn, or turn that setting off.",
        )
    kl = float(logits.measure_kl(at_once, session.logits()))
    limit = logits.ONE_ROW_ALLOWANCE * max_kl
    found = f"A second turn is KL {kl:.4f} from the same text as one prompt (limit {limit:g})."
    return judge("second_turn", [] if kl <= limit else [found], found, metrics={"kl": kl})


def _check_results(session: GenaiSession, tokenizer: StockTokenizer, job: Job) -> Iterator[Check]:
    max_kl = job.settings.get("max_kl", logits.DEFAULT_MAX_KL)
    wants_sample = job.settings.get("sample", True)
    if job.recorded:
        yield _check_against_twin(session, job.recorded, max_kl)
    else:
        yield _check_without_twin(session, tokenizer.encode_question(_SAMPLE_PROMPT))
    if wants_sample or job.settings.get("answers"):
        yield _check_answers(session, tokenizer, job)
    if wants_sample:
        yield _check_second_turn(session, tokenizer.encode_question(_SAMPLE_PROMPT), max_kl)
    model = session.model
    if model.pipeline.has_running_state and not model.has_one_turn:
        sample = tokenizer.encode_question(_SAMPLE_PROMPT)
        yield check_running_state("state", session, sample, model.eos, max_kl, feeds_eos=False)
    if job.settings.get("tasks"):
        yield _check_tasks(session, tokenizer, job)


def _check_provider(profiles: Path, stages: Sequence[str]) -> Check:
    faults = [
        f"The QNN provider ran nothing in {stage}: the work fell back to the CPU."
        for stage in stages
        if qnn.PROVIDER not in genai_config.read_profiled_providers(profiles, stage)
    ]
    if not stages:
        faults.append("The pipeline has no NPU stage.")
    return judge("provider", faults, f"The QNN provider ran all {len(stages)} graphs.")


def _time_conversation(
    session: GenaiSession, prompt: Sequence[int], reply_length: int
) -> tuple[float, float]:
    """Return the seconds until the first token, and those for the rest of the reply."""
    session.reset()
    started = time.perf_counter()
    session.append(prompt)
    row = session.logits()
    first_token = time.perf_counter()
    for _ in range(reply_length):
        row = _force_likeliest(session, row)
    return first_token - started, time.perf_counter() - first_token


def _measure_speed(folder: Path) -> dict[str, Any]:
    """Return the medians of a few conversations, after one that warms the NPU up."""
    started = time.perf_counter()
    with _open_session(folder) as session:
        tokenizer = StockTokenizer(folder)
        load_seconds = time.perf_counter() - started
        generated = min(_TIMED_TOKENS, session.model.capacity // 4)
        length = min(_TIMED_PROMPT, session.model.capacity - generated - 2)
        prompt = (tokenizer.encode_question(_SAMPLE_PROMPT) * length)[:length]
        runs = [_time_conversation(session, prompt, generated) for _ in range(1 + _TIMED_RUNS)]
        first, rest = map(statistics.median, zip(*runs[1:], strict=True))
        return {
            "load_s": load_seconds,
            "first_token_s": first,
            "prompt_tokens": length,
            "prompt_tokens_per_s": length / first,
            "tokens_per_s": generated / rest,
            "peak_memory_mb": sensors.read_peak_memory_mb(),
            "temperature_c": sensors.read_temperature_c(),
        }


def _check_speed(job: Job, scratch: Path) -> Check:
    if job.emulator:
        return skip("speed", NOT_TIMED)
    rows = []
    for mode in job.performance_modes:
        config = genai_config.read_config(job.bundle)
        genai_config.set_performance_mode(config, mode)
        genai_config.link_bundle(job.bundle, config, scratch / mode)
        rows.append({"label": mode, **_measure_speed(scratch / mode)})
    said = "{label}: {tokens_per_s:.1f} tokens/s, the first after {first_token_s:.2f} s."
    return judge("speed", [], " ".join(map(said.format_map, rows)), metrics={"speed": rows})


def run_checks(job: Job) -> Iterator[Check]:
    """Yield the checks of a bundle's results in GenAI, and then of its speed if they are right."""
    qnn.require_device(emulator=job.emulator)
    register_provider()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        profiled, config = Path(scratch, "profiled"), genai_config.read_config(job.bundle)
        if job.emulator:
            genai_config.drop_npu_only_options(config)
        genai_config.enable_profiling(config, profiled)
        genai_config.link_bundle(job.bundle, config, profiled)
        stages = genai_config.list_npu_stages(config)
        with _open_session(profiled) as session:
            tokenizer = StockTokenizer(profiled)
            yield judge("load", [], f"GenAI loads all {len(stages)} graphs.")
            results = list(_check_results(session, tokenizer, job))
        del tokenizer  # it would count towards the peak memory of the timed runs
        results.insert(0, _check_provider(profiled, stages))
        yield from results
        if any(check["status"] == "failed" for check in results):
            yield skip("speed", "Wrong results are not worth timing.")
        else:
            yield _check_speed(job, Path(scratch))
