"""Run a language model's bundle in ONNX Runtime GenAI, and check its results and its speed.

It needs device_support.py beside it, and onnxruntime, onnxruntime-qnn and onnxruntime-genai.
Tasks need task_scoring.py too.
"""

import gc
import json
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import device_support as support
import numpy as np
from device_support import Check, Job, judged, not_run
from numpy.typing import NDArray

Logits = NDArray[np.float32]

_CONFIG = "genai_config.json"
_SAMPLE_PROMPT = "What is the capital of France?"
_SAMPLE_TOKENS, _EMULATED_SAMPLE_TOKENS = 32, 2
_FORCED_TOKENS, _TURN_TOKENS = 2, 7
_ONE_ROW_ALLOWANCE = 5  # max_kl is for a mean over many rows
_TIMED_PROMPT, _TIMED_TOKENS, _TIMED_RUNS = 128, 32, 3
_NEAR_TIE = np.log(2)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def normalize(text: str, normalization: dict[str, Any] | None) -> str:
    """Put a prompt into the Unicode normal form of the bundle's tokenizer, which GenAI skips."""
    if not normalization:
        return text
    form, verbatim = normalization["form"], normalization["verbatim"]
    parts = re.split(f"({'|'.join(map(re.escape, verbatim))})", text) if verbatim else [text]
    return "".join(p if p in verbatim else unicodedata.normalize(form, p) for p in parts)


class Pipeline:
    """The bundle, loaded from a folder of links so that its options can differ."""

    def __init__(self, job: Job, folder: Path, *, mode: str | None = None) -> None:
        """With a `mode`, set up for timing. Without one, every NPU stage writes a profile."""
        config = json.loads((job.bundle / _CONFIG).read_bytes())
        self._model_config, decoder = config["model"], config["model"]["decoder"]
        self.window: int = decoder["sliding_window"]["window_size"]
        # In bundles of the first format GenAI pads, and the context holds one token fewer.
        self._pads: bool = decoder["sliding_window"].get("slide_inputs", True)
        slots = decoder["sliding_window"]["cache_slack"] + self.window if self._pads else None
        self.capacity: int = slots or self._model_config["context_length"]
        self.eos: list[int] = self._model_config["eos_token_id"]
        stages = decoder["pipeline"][0]
        wrappers = (name for name in stages if stages[name]["filename"].endswith("_ctx.onnx"))
        self.graphs = [name for name in wrappers if stages[name]["inputs"]]  # others never run
        self._releases = any("reset_session_idx" in stage for stage in stages.values())
        config["search"]["do_sample"] = False
        config["search"].pop("repetition_penalty", None)
        session = decoder["session_options"]
        for options in (p["QNN"] for p in session["provider_options"] if "QNN" in p):
            if mode:
                options["htp_performance_mode"] = mode
            if job.emulator:
                options.pop("enable_htp_shared_memory_allocator", None)
                options.pop("device_filtering_options", None)
                options.pop("htp_reused_io_limit_mb", None)
        for name in () if mode else self.graphs:
            profile = {"enable_profiling": str(folder / f"profile_{name}")}
            stages[name]["session_options"] = stages[name].get("session_options", session) | profile
        self.folder = folder
        folder.mkdir()
        for path in job.bundle.iterdir():
            if path.is_file() and path.name != _CONFIG:
                _link(path, folder / path.name)
        text = json.dumps(config, ensure_ascii=False)  # GenAI cannot read \u escapes
        (folder / _CONFIG).write_text(text, encoding="utf-8")
        self._model: Any = None
        self._generator: Any = None
        started = time.perf_counter()
        self.restart()
        self.load_seconds = time.perf_counter() - started

    def restart(self) -> None:
        """Start a new conversation."""
        import onnxruntime_genai as og

        self._generator = None
        if self._releases or not self._model:  # a new generator crashes on a released stage
            self.close()
            self._model = og.Model(str(self.folder))
            self.tokenizer = og.Tokenizer(self._model)
        self._generator = og.Generator(self._model, og.GeneratorParams(self._model))

    def close(self) -> None:
        """Free the model, which makes its stages write their profiles."""
        self._generator = self._model = self.tokenizer = None
        gc.collect()  # a stage writes its profile when it is freed

    def ask(self, prompt: str) -> list[int]:
        """Tokenise a prompt, as a user's message if there is a chat template."""
        described = json.loads((self.folder / "tokenizer_config.json").read_bytes())
        if template := described.get("chat_template"):
            messages = json.dumps([{"role": "user", "content": prompt}], ensure_ascii=False)
            prompt = self.tokenizer.apply_chat_template(
                messages, template_str=template, add_generation_prompt=True
            )
        prompt = normalize(prompt, described.get("unicode_normalization"))
        return [int(token) for token in self.tokenizer.encode(prompt)]

    def append(self, tokens: Sequence[int]) -> None:
        """Feed tokens to the generator."""
        self._generator.append_tokens(np.array(tokens, np.int32))

    def logits(self) -> Logits:
        """Return the generator's current logits as a flat array."""
        return np.array(self._generator.get_logits(), np.float32).reshape(-1)

    def score(self, tokens: Sequence[int]) -> list[Logits]:
        """Append `tokens`, and return the logits that follow each."""
        rows: list[Logits] = []
        output = self._generator.get_output
        for start in range(0, len(tokens), self.window):
            self.append(window := tokens[start : start + self.window])
            if self._pads or len(window) == 1:
                rows += list(np.array(output("logits_dequantized")[0, : len(window)]))
            else:
                end, (scale, zero_point) = output("last_row")[0] + 1, output("logits_encoding")
                rows += list((output("logits")[0, end - len(window) : end] - zero_point) * scale)
        return rows

    def force(self, token: int) -> Logits:
        """Put `token` through the token graphs, and return the logits that follow it."""
        certain = np.zeros((1, 1, self._model_config["vocab_size"]), np.float32)
        certain[..., token] = 1e6
        self._generator.set_logits(certain)
        self._generator.generate_next_token()
        return self.logits()

    def likeliest(self, logits: Logits) -> int:
        """The best token that does not end the reply."""
        open_ended = logits.copy()
        open_ended[self.eos] = -np.inf
        return int(open_ended.argmax())

    def rows(self, prompt: Sequence[int], more: Sequence[int]) -> Logits:
        """In a new conversation, the logits after `prompt` and after each of `more`."""
        self.restart()
        self.append(prompt)
        return np.stack([self.logits(), *map(self.force, more)])

    def reply(self, prompt: Sequence[int], max_tokens: int, enough: str | None) -> tuple[str, int]:
        """The greedy reply, up to where it holds `enough`, and its number of tokens."""
        self.restart()
        self.append(prompt[-(self.capacity - 1) :])
        stream, text = self.tokenizer.create_stream(), ""
        for count in range(max_tokens):
            self._generator.generate_next_token()
            token = int(self._generator.get_next_tokens()[0])
            if token in self.eos:
                return text, count
            text += stream.decode(token)
            if self._generator.is_done() or (enough and enough.casefold() in text.casefold()):
                return text, count + 1
        return text, max_tokens

    def providers(self, stage: str) -> set[str]:
        """The providers that ran a stage's nodes. They are known once the model is closed."""
        profiles = self.folder.glob(f"profile_{stage}_*.json")
        events = (event for path in profiles for event in json.loads(path.read_bytes()))
        return {
            event["args"]["provider"] for event in events if "provider" in event.get("args", ())
        }


def log_softmax(logits: Logits) -> NDArray[np.float64]:
    """Convert logits to log-probabilities along the last axis, in float64."""
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def logit_faults(rows: Logits) -> list[str]:
    """Describe what makes these logits unusable, such as NaN or constant values."""
    if not np.isfinite(rows).all():
        return ["The logits are not all finite."]
    if not np.ptp(rows, axis=1).all():
        return ["The output is empty: every token has the same logit."]
    if not np.ptp(rows, axis=0).any():
        return ["The logits are the same whatever the input."]
    return []


def agreement(wanted: Logits, got: Logits, prompt: int, max_kl: float) -> Check:
    """The first `prompt` rows come from the prompt graphs, and the rest from the token graphs."""
    if faults := logit_faults(got):
        return judged("agreement", faults, "")
    twin = log_softmax(wanted)
    kl = (np.exp(twin) * (twin - log_softmax(got))).sum(axis=1)
    chosen = got.argmax(axis=1)
    regret = twin.max(axis=1) - twin[np.arange(len(twin)), chosen]
    metrics = {
        "prompt_kl": float(kl[:prompt].mean()),
        "token_kl": float(kl[prompt:].mean()),
        "max_kl": max_kl,
        "top1": float((regret == 0).mean()),
    }
    found = (
        "Mean KL from the twin is {prompt_kl:.4f} on the prompt graphs and {token_kl:.4f} on the"
        " token graphs (limit {max_kl}); the best token is the same at {top1:.0%} of positions."
    ).format(**metrics)
    if max(metrics["prompt_kl"], metrics["token_kl"]) > max_kl:
        faults.append(found)
    if regret[prompt - 1 :].max() > _NEAR_TIE:
        faults.append("It generates a token that the twin finds less than half as likely.")
    return judged("agreement", faults, found, metrics=metrics, evidence=True)


def beside_float(check: Check, recorded: Path, got: Logits) -> Check:
    """Add how far the twin and `got`, the recorded conversation's last rows, are from float."""
    if not ((recorded / "float_logits.npy").exists() and np.isfinite(got).all()):
        return check
    ideal, twin = (np.load(recorded / f"{n}.npy")[-len(got) :] for n in ("float_logits", "logits"))
    ideal = log_softmax(ideal)
    own, twins = ((np.exp(ideal) * (ideal - log_softmax(x))).sum(1).mean() for x in (got, twin))
    check["metrics"] |= {"float_kl": float(own), "twin_float_kl": float(twins)}
    check["detail"] += f" From float it is {own:.4f}, where the twin's is {twins:.4f}."
    return check


def _against_twin(pipeline: Pipeline, recorded: Path, max_kl: float) -> Check:
    tokens = json.loads((recorded / "expected.json").read_bytes())
    rows = pipeline.score(tokens["prompt"])
    rows += [pipeline.force(token) for token in tokens["generated"]]
    wanted = np.load(recorded / "logits.npy")
    found = agreement(wanted, np.stack(rows), len(tokens["prompt"]), max_kl)
    return beside_float(found, recorded, np.stack(rows))


def _without_twin(pipeline: Pipeline) -> Check:
    room = min(pipeline.window, pipeline.capacity - _FORCED_TOKENS - 1)
    rows = pipeline.score(pipeline.ask(_SAMPLE_PROMPT)[-room:])
    for _ in range(_FORCED_TOKENS):
        rows.append(pipeline.force(pipeline.likeliest(rows[-1])))
    success = "The logits are finite and follow the input. There is no twin to compare them with."
    return judged("logits", logit_faults(np.stack(rows)), success, evidence=True)


def _answers(pipeline: Pipeline, job: Job) -> Check:
    length = _EMULATED_SAMPLE_TOKENS if job.emulator else _SAMPLE_TOKENS
    asked = job.settings.get("answers")
    faults, samples = [], []
    for answer in asked or [{"prompt": _SAMPLE_PROMPT, "contains": "", "max_tokens": length}]:
        prompt, wanted = answer["prompt"], answer["contains"]
        text, count = pipeline.reply(
            pipeline.ask(prompt), answer["max_tokens"], wanted if job.emulator else None
        )
        samples.append({"prompt": prompt, "reply": text})
        if not count:
            faults.append(f"The reply to {prompt!r} is empty.")
        elif wanted.casefold() not in text.casefold():
            faults.append(f"The reply to {prompt!r} lacks {wanted!r}: {text!r}.")
    success = "Each reply holds its expected text." if asked else "The sample reply is not empty."
    return judged("answers", faults, success, metrics={"samples": samples})


def _tasks(pipeline: Pipeline, job: Job) -> Check:
    import task_scoring

    answers = [
        task_scoring.likeliest(case, pipeline.rows)
        if "choices" in case
        else pipeline.reply(case["tokens"], case["max_tokens"], None)[0]
        for case in job.settings["tasks"]
    ]
    return task_scoring.scored(job.settings["tasks"], answers, job.settings.get("max_task_drop"))


def _second_turn(pipeline: Pipeline, max_kl: float) -> Check:
    """The same tokens as one prompt, and as a prompt, a reply and another prompt."""
    usable = [token for token in pipeline.ask(_SAMPLE_PROMPT) if token not in pipeline.eos]
    tokens = (usable * _TURN_TOKENS)[:_TURN_TOKENS]
    pipeline.restart()
    pipeline.append(tokens)
    at_once = log_softmax(pipeline.logits())
    pipeline.restart()
    pipeline.append(tokens[:3])
    pipeline.force(tokens[3])
    try:
        pipeline.append(tokens[4:])
    except RuntimeError as error:
        if "Continuous decoding is not supported" not in str(error):
            raise
        return not_run(
            "second_turn",
            "GenAI refuses a second turn, as it does with enable_htp_shared_memory_allocator."
            " Make a new generator for each turn, or turn that setting off.",
        )
    kl = float((np.exp(at_once) * (at_once - log_softmax(pipeline.logits()))).sum())
    limit = _ONE_ROW_ALLOWANCE * max_kl
    found = f"A second turn is KL {kl:.4f} from the same text as one prompt (limit {limit:g})."
    return judged("second_turn", [] if kl <= limit else [found], found, metrics={"kl": kl})


def _time(pipeline: Pipeline) -> dict[str, Any]:
    """Medians of a few conversations, after one that warms the NPU up."""
    generated = min(_TIMED_TOKENS, pipeline.capacity // 4)
    length = min(_TIMED_PROMPT, pipeline.capacity - generated - 2)
    prompt = (pipeline.ask(_SAMPLE_PROMPT) * length)[:length]
    firsts, rests = [], []
    for _ in range(1 + _TIMED_RUNS):
        pipeline.restart()
        started = time.perf_counter()
        pipeline.append(prompt)
        token = pipeline.likeliest(pipeline.logits())
        firsts.append(time.perf_counter() - started)
        for _ in range(generated):
            token = pipeline.likeliest(pipeline.force(token))
        rests.append(time.perf_counter() - started - firsts[-1])
    first, rest = statistics.median(firsts[1:]), statistics.median(rests[1:])
    return {
        "load_s": pipeline.load_seconds,
        "first_token_s": first,
        "prompt_tokens": length,
        "prompt_tokens_per_s": length / first,
        "tokens_per_s": generated / rest,
        "peak_memory_mb": support.peak_memory_mb(),
        "temperature_c": support.temperature_c(),
    }


def _speed(job: Job, scratch: Path) -> Check:
    if job.emulator:
        return not_run("speed", "An emulator's timing says nothing about a device.")
    rows = []
    for mode in dict.fromkeys(job.performance_modes):
        pipeline = Pipeline(job, scratch / mode, mode=mode)
        rows.append({"label": mode, **_time(pipeline)})
        pipeline.close()
    said = "{label}: {tokens_per_s:.1f} tokens/s, the first after {first_token_s:.2f} s."
    return judged("speed", [], " ".join(map(said.format_map, rows)), metrics={"speed": rows})


def checks(job: Job) -> Iterator[Check]:
    """Yield the checks of a bundle that runs through ONNX Runtime GenAI."""
    import onnxruntime_genai as og
    import onnxruntime_qnn

    support.qnn_device(job)
    og.register_execution_provider_library(support.PROVIDER, onnxruntime_qnn.get_library_path())
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        pipeline = Pipeline(job, Path(name, "profiled"))
        yield judged("load", [], f"GenAI loads all {len(pipeline.graphs)} graphs.")
        if job.recorded:
            results = [_against_twin(pipeline, job.recorded, job.settings.get("max_kl", 0.02))]
        else:
            results = [_without_twin(pipeline)]
        if job.settings.get("answers") or job.settings.get("sample", True):
            results.append(_answers(pipeline, job))
        if job.settings.get("sample", True):
            results.append(_second_turn(pipeline, job.settings.get("max_kl", 0.02)))
        if job.settings.get("tasks"):
            results.append(_tasks(pipeline, job))
        pipeline.close()
        faults = [
            f"The QNN provider ran nothing in {stage}: the work fell back to the CPU."
            for stage in pipeline.graphs
            if support.PROVIDER not in pipeline.providers(stage)
        ] + ([] if pipeline.graphs else ["The pipeline has no NPU stage."])
        yield judged("provider", faults, f"The QNN provider ran all {len(pipeline.graphs)} graphs.")
        yield from results
        if faults or any(check["status"] == "failed" for check in results):
            yield not_run("speed", "Wrong results are not worth timing.")
        else:
            yield _speed(job, Path(name))


if __name__ == "__main__":
    sys.exit(support.main(checks))
