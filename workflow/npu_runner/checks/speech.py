"""These checks run a Whisper's bundle in ONNX Runtime GenAI."""

import json
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from npu_runner import sensors
from npu_runner.checks.harness import NOT_TIMED, Job
from npu_runner.results import Check, judge, skip
from npu_runner.scoring import logits
from npu_runner.sessions import qnn
from npu_runner.sessions.genai import register_provider
from npu_runner.sessions.whisper import Whisper
from npu_runner.transcription import Floats, decode_window, force_transcript, list_text_tokens

SOUND = "sound.npy"

_EMULATED_TOKENS = 4
_TIMED_TOKENS, _TIMED_RUNS = 32, 3


def _check_against_twin(
    model: Whisper, samples: Floats, twin: logits.TwinRecording, count: int, max_kl: float
) -> Check:
    got = force_transcript(model.start(samples), twin.prompt, twin.generated[:count])
    if not np.isfinite(got).all():
        return judge("agreement", ["The logits are not all finite."], "")
    rows = slice(len(got))
    kl = float(logits.measure_kl(twin.logits[rows], got).mean())
    found = f"Mean KL from the twin is {kl:.4f} (limit {max_kl}) over {len(got)} forced tokens."
    metrics = {"mean_kl": kl, "max_kl": max_kl}
    check = judge(
        "agreement", [] if kl <= max_kl else [found], found, metrics=metrics, evidence=True
    )
    compared = logits.TwinRecording([], [], twin.logits[rows], twin.float_logits[rows])
    logits.add_float_kl(check, compared, got)
    return check


def check_transcript(
    model: Whisper, samples: Floats, twin: logits.TwinRecording, name: str
) -> Check:
    """Transcribe the recording `name` for the report, and fail if its words go missing."""
    decoded = decode_window(model.start(samples), model.prompting)
    text = model.decode(list_text_tokens([decoded], model.prompting))
    faults = (
        [f"The transcript of {name} is empty."] if twin.generated and not decoded.tokens else []
    )
    metrics = {"samples": [{"prompt": name, "reply": text}]}
    return judge("answers", faults, f"It transcribes {name}.", metrics=metrics)


def _time_window(model: Whisper, samples: Floats, count: int) -> tuple[float, float]:
    """Return the seconds until the first logits, and those for `count` more tokens."""
    started = time.perf_counter()
    session = model.start(samples)
    session.logits()
    encoded = time.perf_counter()
    force_transcript(session, [], [0] * count)
    return encoded - started, time.perf_counter() - encoded


def _measure_speed(job: Job, mode: str, samples: Floats) -> dict[str, Any]:
    """Return the medians of a few windows, after one that warms the NPU up."""
    started = time.perf_counter()
    model = Whisper(job.bundle, {"htp_performance_mode": mode})
    load_seconds = time.perf_counter() - started
    count = min(_TIMED_TOKENS, model.prompting.max_tokens - 2)
    runs = [_time_window(model, samples, count) for _ in range(1 + _TIMED_RUNS)]
    first, rest = map(statistics.median, zip(*runs[1:], strict=True))
    return {
        "label": mode,
        "load_s": load_seconds,
        "first_token_s": first,
        "tokens_per_s": count / rest,
        "peak_memory_mb": sensors.read_peak_memory_mb(),
        "temperature_c": sensors.read_temperature_c(),
    }


def check_speed(job: Job, samples: Floats) -> Check:
    """Time the encoder and the decoder in each of the job's performance modes."""
    rows = [_measure_speed(job, mode, samples) for mode in job.performance_modes]
    said = "{label}: {tokens_per_s:.1f} tokens/s, after {first_token_s:.2f} s to hear a window."
    return judge("speed", [], " ".join(map(said.format_map, rows)), metrics={"speed": rows})


def run_checks(job: Job) -> Iterator[Check]:
    """Yield the checks of a bundle's results in GenAI, and then of its speed if they are right."""
    if not job.recorded:
        raise ValueError("Name the folder of the twin's recording with --recorded.")
    qnn.require_device(emulator=job.emulator)
    register_provider()
    model = Whisper(job.bundle, dict.fromkeys(qnn.NPU_ONLY_OPTIONS, "0") if job.emulator else None)
    yield judge("load", [], "GenAI loads the encoder and the decoder.")
    twin, samples = logits.TwinRecording.read(job.recorded), np.load(job.recorded / SOUND)
    count = _EMULATED_TOKENS if job.emulator else len(twin.generated)
    max_kl = job.settings.get("max_kl", logits.DEFAULT_MAX_KL)
    agreement = _check_against_twin(model, samples, twin, count, max_kl)
    yield agreement
    if job.emulator:
        yield skip("speed", NOT_TIMED)
    elif agreement["status"] == "passed":
        name = json.loads((job.recorded / "expected.json").read_bytes())["name"]
        yield check_transcript(model, samples, twin, name)
        del model
        yield check_speed(job, samples)
