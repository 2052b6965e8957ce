"""The user's tasks are posed as tokens, and answered by the float model and then by the twin."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.progress import track
from npu_assets.bundle.results import Check, write_checks
from npu_assets.models.reference import compute_float_logits, generate_greedily
from npu_assets.runtimes.genai.loading import load_model
from npu_assets.runtimes.genai.tokenizer import GenaiTokenizer
from npu_assets.text.chat_template import Conversation
from npu_assets.text.constraints import ConstrainedChoice, load_vocabulary
from npu_assets.text.examples import Example
from npu_assets.text.tasks import Task, read_tasks
from npu_assets.text.token_ids import read_token_ids
from npu_assets.text.tokenizer import Tokenizer
from npu_runner.scoring.tasks import judge_answers, pick_choice, read_constraint
from npu_runner.sessions.interface import score_reply

Case = dict[str, Any]
"""`npu_runner.scoring.tasks` describes a case."""

_BATCH_TOKENS = 2048  # each keeps its cache, or a row of logits, while its batch runs
_CHARACTERS_A_TOKEN = 16


def _require_fit(place: str, case: Case, context: int) -> None:
    if len(case["tokens"]) + max(map(len, case.get("choice_tokens", [[0]]))) >= context:
        raise BuildError(
            f"{place}: line {case['line']} does not fit in the context of {context} tokens."
            " Shorten it, or raise context_length."
        )


def _tokenize_task(tokenizer: Tokenizer, place: str, task: Task, context: int | None) -> Case:
    if task.audio:
        raise BuildError(
            f'{place}: "audio" is for speech models, and this is none. Remove the line.'
        )
    asked = Example(place, Conversation(place, task.chat, task.tools, documents=task.documents))
    text = tokenizer.text_of(asked, enable_thinking=False)
    opening = [] if tokenizer.original else tokenizer.opening
    tokens = tokenizer.encode(text[: context and context * _CHARACTERS_A_TOKEN])

    def encode_choice(choice: str) -> list[int]:
        """Tokenise a choice as it follows the prompt. With no template, a space comes first."""
        spaced = choice if tokenizer.original or text[-1:].isspace() else f" {choice.lstrip()}"
        whole = tokenizer.encode(text + spaced)
        is_apart = whole[: len(tokens)] == tokens and whole[len(tokens) :]
        return whole[len(tokens) :] if is_apart else tokenizer.encode(spaced)

    case: Case = {"line": int(place.rpartition(":")[2]), "prompt": task.chat[-1]["content"] or ""}
    case["digest"] = files.digest(task.identity)
    case |= task.judges
    if task.tool_call and task.tools:
        case["tools"] = task.tools
    try:
        if constraint := task.make_constraint():
            case["constraint"] = constraint
    except BuildError as error:
        raise BuildError(f'{place}: {error} Simplify it, or remove "constrained".') from error
    if task.choices:
        case |= {"choices": task.choices, "answer": task.answer}
        case["choice_tokens"] = list(map(encode_choice, task.choices))
    case["tokens"] = opening + tokens
    if context:
        _require_fit(place, case, context)
    room = context - len(opening + tokens) if context else task.max_tokens
    return case | {"max_tokens": min(task.max_tokens, room)}


def pose(*, tasks: Path, tokenizer: Path, context_length: int | None, output: Path) -> None:
    """Tokenise the user's tasks, and refuse any that does not fit in the context."""
    encoder = Tokenizer(tokenizer)
    cases = [_tokenize_task(encoder, *task, context_length) for task in read_tasks(tasks).items()]
    files.write_json(output, {"format_version": 1, "cases": cases})


def _split_batches(cases: Sequence[Case]) -> Iterator[list[Case]]:
    batch: list[Case] = []
    size = 0
    for case in cases:
        own = len(case["tokens"]) * len(case.get("choices", [0])) + case["max_tokens"]
        if batch and size + own > _BATCH_TOKENS:
            yield batch
            batch, size = [], 0
        batch.append(case)
        size += own
    if batch:
        yield batch


def _choose_in_float(checkpoint: Path, cases: list[Case], context: int) -> None:
    asked = list(
        {(tuple(c["tokens"]), tuple(t[:-1])): 0 for c in cases for t in c["choice_tokens"]}
    )
    rows = [range(len(prompt) - 1, len(prompt + more)) for prompt, more in asked]
    logits = compute_float_logits(
        checkpoint, [prompt + more for prompt, more in asked], rows, context
    )
    found = dict(zip(asked, logits, strict=True))
    for case in cases:
        case["float"] = pick_choice(case, lambda prompt, more: found[tuple(prompt), tuple(more)])


def answer_in_float(
    *,
    posed: Path,
    checkpoint: Path,
    tokenizer: Path,
    context_length: int,
    output: Path,
) -> None:
    """Write `posed` again, with the float model's answers."""
    document, encoder = files.read_json(posed), GenaiTokenizer(tokenizer)
    written = [case for case in document["cases"] if "choices" not in case]
    written.sort(key=lambda case: case["max_tokens"])
    eos = read_token_ids(tokenizer).eos
    vocabulary = cache(partial(load_vocabulary, tokenizer, eos[0]))
    for batch in track(list(_split_batches(written)), "Answering in float"):
        prompts, longest = [case["tokens"] for case in batch], batch[-1]["max_tokens"]
        choosers = {
            place: ConstrainedChoice(vocabulary(), constraint)
            for place, constraint in enumerate(map(read_constraint, batch))
            if constraint
        }
        replies = generate_greedily(checkpoint, prompts, longest, eos, context_length, choosers)
        for case, reply in zip(batch, replies, strict=True):
            case["float"] = encoder.decode(reply[: case["max_tokens"]])
    for batch in _split_batches([case for case in document["cases"] if "choices" in case]):
        _choose_in_float(checkpoint, batch, context_length)
    files.write_json(output, document)


def check(
    *, tasks: Path, twin: Path, max_task_drop: float | None, output: Path, threads: int = 1
) -> None:
    """Score the twin on the tasks, against the float model's answers that `tasks` holds."""
    session, tokenizer = load_model(twin, threads).start(), GenaiTokenizer(twin)
    cases, answers = files.read_json(tasks)["cases"], []
    for case in cases:  # a hybrid holds less than its context
        _require_fit(f"validation.tasks:{case['line']}", case, session.model.capacity)
    for case in track(cases, "Answering with the twin"):
        if "choices" in case:
            answers.append(pick_choice(case, partial(score_reply, session)))
        else:
            session.reset(read_constraint(case))
            session.append(case["tokens"])
            answers.append(tokenizer.decode(list(session.generate(case["max_tokens"]))))
    found = judge_answers(cases, answers, max_task_drop)
    write_checks(output, [Check.model_validate({**found, "level": "twin", "evidence": None})])
