"""/v1/completions continues plain text, and scores it for evaluation harnesses."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

from npu_assets.serve.envelope import Envelope
from npu_assets.serve.errors import ApiError
from npu_assets.serve.language_model import Generation, LanguageModel, Scored, Step
from npu_assets.serve.reply import Work
from npu_assets.serve.requests import CompletionRequest

_MOST_SCORES = 1 << 20


def _describe_logprobs(scored: Sequence[Scored], offset: int) -> dict[str, Any]:
    """Where two tokens have the same text, as parts of characters do, the likelier one stays."""
    return {
        "tokens": [each.text for each in scored],
        "token_logprobs": [each.logprob for each in scored],
        "top_logprobs": [
            None if each.logprob is None else dict([(each.text, each.logprob), *each.best[::-1]])
            for each in scored
        ],
        "text_offset": list(accumulate((len(each.text) for each in scored), initial=offset))[:-1],
    }


def _make_choice(
    request: CompletionRequest, index: int, step: Step, offset: int, finish_reason: str | None
) -> dict[str, Any]:
    logprobs = None if request.logprobs is None else _describe_logprobs(step.scored, offset)
    return {"index": index, "text": step.text, "logprobs": logprobs, "finish_reason": finish_reason}


def _require_bounded_answer(
    request: CompletionRequest, prompts: list[list[int]], room: int
) -> None:
    """A whole answer is held in memory, and a few bytes of request can ask for a great deal."""
    tokens = sum(min(len(prompt) + request.max_tokens, room) for prompt in prompts)
    if tokens * (1 + (request.logprobs or 0)) > _MOST_SCORES:
        message = f"The answer could hold over {_MOST_SCORES:,} tokens. Send fewer prompts at once."
        raise ApiError(message, param="prompt")


def complete(model: LanguageModel, request: CompletionRequest) -> Work:
    """Answer each of the request's prompts in turn."""
    prompts = []
    for prompt in request.prompt:
        opening = model.tokenizer.opening
        prompts.append(opening + model.encode(prompt) if isinstance(prompt, str) else prompt)
        model.require_fit(prompts[-1])
        yield None
    _require_bounded_answer(request, prompts, model.model.capacity)
    envelope, choices = Envelope(request, "cmpl", "text_completion"), []
    for index, tokens in enumerate(prompts):
        generation = Generation(model, request, envelope.usage, request.logprobs)
        if request.echo:
            reading, start = generation.echo_prompt(tokens), 0
        else:
            reading = generation.read_prompt(tokens, None)
            start = sum(map(len, model.tokenizer.spell_prompt(tokens)))
        pieces, scored, offset = [], list[Scored](), start
        for step in chain(reading, generation.write_reply(request.max_tokens)):
            if request.stream and (step.text or step.scored):
                yield envelope.wrap_chunk(_make_choice(request, index, step, offset, None))
                offset += sum(len(each.text) for each in step.scored)
            else:
                pieces.append(step.text)
                scored += step.scored
                yield None
        rest = Step("".join(pieces), scored)
        choices.append(_make_choice(request, index, rest, start, generation.finish_reason))
        if request.stream:
            yield envelope.wrap_chunk(choices.pop())
    if request.stream:
        yield from envelope.end_stream()
    else:
        yield envelope.wrap_whole(choices)
