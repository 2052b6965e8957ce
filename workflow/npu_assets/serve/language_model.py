"""A language model's one session serves every request, and keeps its KV cache between them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npu_assets.llm.divergence import log_softmax
from npu_assets.qnn.tensor_names import VISION_SETTINGS
from npu_assets.runtimes.genai.loading import load_model
from npu_assets.runtimes.genai.tokenizer import GenaiTokenizer
from npu_assets.serve.errors import ApiError
from npu_assets.serve.pictures import PictureReader
from npu_assets.serve.requests import GenerationRequest
from npu_assets.serve.stop_scanner import StopScanner
from npu_runner.constraint import Constraint
from npu_runner.sessions.genai import GREEDY, Images, Search
from npu_runner.sessions.interface import Logits


class Scored(NamedTuple):
    """This is a token's text with its log probability, and the likeliest tokens at its place."""

    text: str
    logprob: float | None
    best: list[tuple[str, float]]


class Step(NamedTuple):
    """A step of a reply has the text that may be shown now, and any tokens that were scored."""

    text: str = ""
    scored: Sequence[Scored] = ()


@dataclass
class Usage:
    """This counts a request's tokens."""

    prompt: int = 0
    cached: int = 0
    completion: int = 0

    def to_json(self) -> dict[str, Any]:
        """Return the counts as OpenAI's `usage`."""
        return {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
            "prompt_tokens_details": {"cached_tokens": self.cached},
        }


def _choose_search(request: GenerationRequest, vocab_size: int) -> Search:
    if request.temperature == 0 or request.top_p == 0:
        return GREEDY
    search: dict[str, float] = request.model_dump(
        include={"temperature", "top_p"}, exclude_none=True
    )
    if request.top_k is not None:
        search["top_k"] = request.top_k if 0 < request.top_k < vocab_size else vocab_size
    if search:
        search["do_sample"] = True
    if request.seed is not None:
        search["random_seed"] = request.seed % 2**31
    return search


class LanguageModel:
    """This is a language model's twin or bundle, loaded in GenAI."""

    def __init__(self, folder: Path) -> None:
        self.model, self.tokenizer = load_model(folder), GenaiTokenizer(folder, dated=True)
        self.session = self.model.start(greedy=False)
        has_tower = (folder / VISION_SETTINGS).is_file()
        self.pictures = PictureReader(folder, self.tokenizer) if has_tower else None

    @cached_property
    def _most_characters(self) -> int:
        return self.model.capacity * max(map(len, self.tokenizer.own.get_vocab()))

    def _refuse_length(self, length: str) -> ApiError:
        return ApiError(
            f"This model's maximum context length is {self.model.capacity} tokens, with the reply."
            f" The prompt has {length}. Shorten it, or build with a longer context_length.",
            code="context_length_exceeded",
        )

    def require_plausible_length(self, text: str) -> None:
        """Refuse a prompt that cannot possibly fit, without tokenising it."""
        if len(text) > self._most_characters:
            raise self._refuse_length(f"{len(text):,} characters")

    def encode(self, text: str) -> list[int]:
        """Tokenise a prompt of a plausible length."""
        self.require_plausible_length(text)
        return self.tokenizer.encode(text)

    def require_fit(self, tokens: Sequence[int]) -> None:
        """Refuse a prompt that is empty, leaves no room for a reply or has unknown tokens."""
        if len(tokens) >= self.model.capacity:
            raise self._refuse_length(f"{len(tokens):,} tokens")
        if not tokens:
            raise ApiError("The prompt is empty. Write something.")
        size = self.model.pipeline.vocab_size
        if min(tokens) < 0 or max(tokens) >= size:
            raise ApiError(f"This model's token ids go from 0 to {size - 1}. Use its tokenizer.")

    def score(self, logits: Logits, token: int, text: str, alternatives: int) -> Scored:
        """Return the log probability that one row of logits gives a token."""
        logprobs = log_softmax(logits)
        best = np.argpartition(-logprobs, alternatives)[:alternatives].tolist()
        best.sort(key=lambda other: -logprobs[other])
        named = [
            (text if other == token else self.tokenizer.decode([other]), float(logprobs[other]))
            for other in best
        ]
        return Scored(text, float(logprobs[token]), named)


class Generation:
    """A generation answers one prompt. With `alternatives`, it scores every token."""

    def __init__(
        self,
        model: LanguageModel,
        request: GenerationRequest,
        usage: Usage,
        alternatives: int | None,
    ) -> None:
        self._model, self._session = model, model.session
        self._request, self._usage, self._alternatives = request, usage, alternatives
        self._search = _choose_search(request, model.model.pipeline.vocab_size)
        self.finish_reason = "length"

    def _cut_into_windows(self, tokens: Sequence[int]) -> Iterator[Sequence[int]]:
        """A hang-up is noticed between windows, if GenAI lets a prompt come in pieces."""
        loaded = self._model.model
        size = len(tokens) if loaded.has_one_turn else loaded.window
        return (tokens[start : start + size] for start in range(0, len(tokens), size))

    def read_prompt(
        self, tokens: Sequence[int], constraint: Constraint | None, images: Images | None = None
    ) -> Iterator[Step]:
        """Feed the part of a prompt that the KV cache lacks."""
        if self._search != self._session.search or "random_seed" in self._search:
            self._session.search = self._search
            self._session.reset()
        new = self._session.prepare_for(tokens, constraint, images)
        self._usage.prompt += len(tokens)
        self._usage.cached += len(tokens) - len(new)
        for window in self._cut_into_windows(new):
            self._session.append(window)
            yield Step()

    def echo_prompt(self, tokens: Sequence[int]) -> Iterator[Step]:
        """Feed a whole prompt, and yield its own text and scores."""
        pieces = iter(self._model.tokenizer.spell_prompt(tokens))
        if self._alternatives is None:
            yield from self.read_prompt(tokens, None)
            yield Step("".join(pieces))
            return
        self._session.search = self._search
        self._session.reset()
        self._usage.prompt += len(tokens)
        before = None
        for window in self._cut_into_windows(tokens):
            scored = []
            for token, logits in zip(window, self._session.score(window), strict=True):
                if before is None:
                    scored.append(Scored(next(pieces), None, []))
                else:
                    scored.append(
                        self._model.score(before, token, next(pieces), self._alternatives)
                    )
                before = logits
            yield Step("".join(each.text for each in scored), scored)

    def write_reply(self, max_tokens: int | None) -> Iterator[Step]:
        """Yield the reply, up to a stop sequence, an EOS, `max_tokens` or the context's end."""
        room = self._model.model.capacity - len(self._session.tokens)
        decode, scanner = self._model.tokenizer.stream().decode, StopScanner(self._request.stop)
        for _ in range(room if max_tokens is None else min(room, max_tokens)):
            logits = None if self._alternatives is None else self._session.logits()
            token = next(self._session.generate(1), None)
            if token is None:
                self.finish_reason = "stop"
                break
            self._usage.completion += 1
            piece, scored = decode(token), []
            if logits is not None:
                scored.append(self._model.score(logits, token, piece, self._alternatives or 0))
            yield Step(scanner.feed(piece), scored)
            if scanner.has_stopped:
                self.finish_reason = "stop"
                return
        yield Step(scanner.held)
