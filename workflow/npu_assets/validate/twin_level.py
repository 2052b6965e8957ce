"""The twin level runs the quantised pipeline in GenAI on the CPU, against the float model."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.progress import track
from npu_assets.bundle.results import Check, judge, skip, write_checks
from npu_assets.config.validation import Answer
from npu_assets.llm.divergence import kl_divergence, negative_log_likelihood
from npu_assets.models.architecture import read_decoder
from npu_assets.models.reference import compute_float_logits, generate_greedily
from npu_assets.runtimes.genai.loading import load_model
from npu_assets.runtimes.genai.tokenizer import GenaiTokenizer
from npu_assets.text.examples import MAX_TEXT_BYTES, is_jsonl, read_examples
from npu_assets.text.tokenizer import Tokenizer
from npu_assets.validate import parts
from npu_assets.validate.clipping import check_clipping, measure_clipping
from npu_assets.validate.loss_split import measure_loss_split
from npu_assets.validate.scenarios import (
    Scenario,
    describe_running_state,
    find_overflow_faults,
    list_scenarios,
    play,
)
from npu_assets.validate.text_kinds import check_text_kinds, encode_text_kinds
from npu_runner.sessions.genai import Model
from npu_runner.sessions.interface import Logits

LEVEL = "twin"
MIN_POSITIONS = 512
_MAX_POSITIONS = 768
_TEXT_WINDOW = 256
_READ_CHARACTERS = 1 << 16
_OVERLAP_TOKENS = 32
_SAMPLE_PROMPT, _SAMPLE_TOKENS = "What is the capital of France?", 12

Tokens = list[int]


def encode_evaluation_text(tokenizer: Tokenizer, text: Path) -> list[Tokens]:
    """Return the tokens of a text's start, or of a .jsonl file's first examples."""
    if is_jsonl(text):
        pieces, count = [], 0
        for example in read_examples(text):
            if count < _MAX_POSITIONS:
                pieces.append(tokenizer.example(example, _READ_CHARACTERS))
                count += len(pieces[-1])
    else:
        pieces = [tokenizer.encode(files.read_text(text, MAX_TEXT_BYTES)[:_READ_CHARACTERS])]
    if (count := sum(map(len, pieces))) < MIN_POSITIONS:
        raise BuildError(
            f"The evaluation text {text} has {count} tokens. Give at least {MIN_POSITIONS}."
        )
    return pieces


def _digest_text(text: Path) -> str:
    """Identify the evaluation text, however it was saved, so that `compare` can tell two apart."""
    lines = files.read_text(text, MAX_TEXT_BYTES).splitlines()
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def _cut_windows(pieces: list[Tokens], opening: Tokens, size: int) -> list[Tokens]:
    """Each piece starts a window of its own, and every window starts with `opening`."""
    found, step, positions = list[Tokens](), size - len(opening), _MAX_POSITIONS
    for piece in pieces:
        rest = (piece[len(opening) :] if piece[: len(opening)] == opening else piece)[:positions]
        found += (opening + rest[start : start + step] for start in range(0, len(rest), step))
        positions -= len(rest)
    return found


def _check_held_out(scored: list[Tokens], calibration: Path, *, chats: bool) -> Check:
    """Chats share their system prompt, so one counts as seen only if its end is."""

    def list_runs(sequence: Tokens) -> set[tuple[int, ...]]:
        return set(zip(*(sequence[i:] for i in range(_OVERLAP_TOKENS)), strict=False))

    seen = set().union(*map(list_runs, files.read_json(calibration)["sequences"]))
    is_seen = any(
        list_runs(piece[-_OVERLAP_TOKENS:] if chats else piece) & seen for piece in scored
    )
    fault = "The evaluation text was used for calibration. Set validation.text to other text."
    subject = "No example's last" if chats else "No run of"
    success = f"{subject} {_OVERLAP_TOKENS} tokens are also in the calibration data."
    return judge("held_out_text", LEVEL, [fault] if is_seen else [], success)


def _check_quality(
    model: Model, texts: list[Tokens], floats: Sequence[Logits], max_kl: float, text_sha256: str
) -> Check:
    kl, same, own, ideal = [], [], [], []
    for tokens, wanted in track(list(zip(texts, floats, strict=True)), "Scoring the twin"):
        got = model.start().score(tokens)
        kl.append(kl_divergence(wanted, got))
        same.append(got.argmax(axis=1) == wanted.argmax(axis=1))
        own.append(negative_log_likelihood(got[:-1], tokens[1:]))
        ideal.append(negative_log_likelihood(wanted[:-1], tokens[1:]))
    metrics: dict[str, Any] = {
        "text_sha256": text_sha256,
        "positions": sum(map(len, texts)),
        "kl": float(np.concatenate(kl).mean()),
        "max_kl": max_kl,
        "first_position_kl": float(np.mean([window[0] for window in kl])),
        "top1": float(np.concatenate(same).mean()),
        "perplexity": float(np.exp(np.concatenate(own).mean())),
        "float_perplexity": float(np.exp(np.concatenate(ideal).mean())),
    }
    found = (
        "Mean KL {kl:.4f} (limit {max_kl}) over {positions} positions; top-1 agreement {top1:.1%};"
        " perplexity {perplexity:.2f} against {float_perplexity:.2f} in float."
    ).format(**metrics)
    advice = "Calibrate on text more like this, or use more bits."
    faults = [] if metrics["kl"] <= max_kl else [found, advice]
    return judge("quality", LEVEL, faults, found, metrics=metrics, evidence="twin")


def _check_generation(
    model: Model, cases: list[Scenario], tokens: Tokens, floats: dict[int, Logits], max_kl: float
) -> Iterator[Check]:
    kl = {}
    for case in track(cases, "Generating with the twin"):
        got, session = play(model, case, tokens)
        kl[case.name] = float(kl_divergence([floats[row] for row in case.rows], got).mean())
    faults = [f"{k}: mean KL {v:.4f} is over {max_kl}." for k, v in kl.items() if not v <= max_kl]
    played = f"{len(kl)} scenarios" if len(kl) > 1 else f"the scenario '{cases[0].name}'"
    success = f"Mean KL is at most {max(kl.values()):.4f} (limit {max_kl}) in {played}."
    if model.pipeline.has_running_state:
        success += f" {describe_running_state(kl)}"
    yield judge("generation", LEVEL, faults, success, metrics={"kl": kl, "max_kl": max_kl})
    if cases[-1].rows.stop == model.capacity:
        success = f"The context holds {model.capacity} tokens, and GenAI refuses more."
        yield judge("context_limit", LEVEL, find_overflow_faults(session, tokens[0]), success)
    else:
        yield skip("context_limit", LEVEL, "No scenario that ran fills the context.")


def _check_answers(
    model: Model, tokenizer: GenaiTokenizer, checkpoint: Path, asked: list[Answer]
) -> Check:
    """Record replies beside the float model's; the configured ones must hold their text."""
    prompts = [answer.prompt for answer in asked] or [_SAMPLE_PROMPT]
    longest = max((answer.max_tokens for answer in asked), default=_SAMPLE_TOKENS)
    inputs = [tokenizer.ask(prompt)[-(model.capacity - 1) :] for prompt in prompts]
    ideals = generate_greedily(checkpoint, inputs, longest, model.eos, model.capacity)
    samples = []
    for prompt, tokens, ideal in zip(prompts, inputs, ideals, strict=True):
        session = model.start()
        session.append(tokens)
        reply = tokenizer.decode(list(session.generate(longest)))
        samples.append({"prompt": prompt, "twin": reply, "float": tokenizer.decode(ideal)})
    faults = [
        f"The reply to {answer.prompt!r} lacks {answer.contains!r}: {sample['twin']!r}."
        for answer, sample in zip(asked, samples, strict=False)
        if answer.contains.casefold() not in sample["twin"].casefold()
    ]
    faults += [
        f"The reply to {s['prompt']!r} is empty." for s in samples if s["float"] and not s["twin"]
    ]
    success = "Each reply holds its expected text." if asked else "The sample reply is not empty."
    return judge("answers", LEVEL, faults, success, metrics={"samples": samples})


def check(
    *,
    twin: Path,
    graphs: Path,
    quantized: Path,
    checkpoint: Path,
    calibration: Path,
    text: Path,
    max_kl: float,
    max_generation_kl: float,
    max_text_kind_kl: float,
    max_overshoot: float,
    min_part_sqnr_db: float,
    answers: list[Answer],
    brief: bool,
    output: Path,
    threads: int = 1,
) -> None:
    """Write the twin level's checks. `brief` plays one scenario and asks only `answers`."""
    model, tokenizer = load_model(twin, threads), GenaiTokenizer(twin)
    pieces = encode_evaluation_text(tokenizer, text)
    context, opening = model.capacity, tokenizer.opening
    texts = _cut_windows(pieces, opening, min(_TEXT_WINDOW, context - 1))
    has_tower = read_decoder(checkpoint).takes_embeddings
    kinds = encode_text_kinds(tokenizer, context - 1, only_chats=has_tower)
    tokens = [token for piece in pieces for token in piece if token not in model.eos]
    cases = list_scenarios(
        model.window, context, has_running_state=model.pipeline.has_running_state, brief=brief
    )
    if not cases:
        raise BuildError(
            f"A context of {context} is too short to test generation in. Raise context_length, or"
            " set validation.twin to false."
        )
    # Every scenario is a prefix of one conversation, so one float pass serves them all.
    rows = sorted({row for case in cases for row in case.rows})
    conversation = np.resize(opening + tokens, rows[-1] + 1).tolist()
    scored = [*texts, *kinds.values()]
    forced, *floats = compute_float_logits(
        checkpoint,
        [conversation, *scored],
        [rows, *(range(len(window)) for window in scored)],
        context,
        threads,
    )
    by_row = dict(zip(rows, forced, strict=True))
    kind_floats = dict(zip(kinds, floats[len(texts) :], strict=True))
    sequences = {"the evaluation text": texts} | {name: [run] for name, run in kinds.items()}
    clipping = measure_clipping(quantized, sequences, context, threads)
    quality = _check_quality(model, texts, floats[: len(texts)], max_kl, _digest_text(text))
    split = measure_loss_split(quantized, checkpoint, texts[0], floats[0], context, threads)
    quality.metrics["kl_by_source"] = split
    checks = [
        _check_held_out(pieces if is_jsonl(text) else texts, calibration, chats=is_jsonl(text)),
        quality,
        check_text_kinds(model, kinds, kind_floats, clipping, max_text_kind_kl),
        check_clipping(clipping, max_overshoot),
        *_check_generation(model, cases, conversation, by_row, max_generation_kl),
    ]
    if answers or not brief:
        checks.append(_check_answers(model, tokenizer, checkpoint, answers))
    if brief:
        skipped = "the other scenarios" + ("" if answers else " and the sample reply")
        checks.append(skip("full_depth", LEVEL, f"validation.depth is brief: it skips {skipped}."))
    window = np.resize(opening + tokens, model.window + 1).tolist()
    del model
    floats.clear()
    kind_floats.clear()
    context = max(context, len(window))  # a hybrid holds one window less than its graphs do
    checks.append(parts.check_against_float(graphs, checkpoint, window, context, min_part_sqnr_db))
    write_checks(output, checks)
