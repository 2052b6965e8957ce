"""The float32 model, exactly as the checkpoint defines it, run a layer at a time.

BLAS is held to one thread, because its idle threads spin, which stalls a host with busy cores.
"""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from npu_assets.base.progress import track
from npu_assets.llm.model.architecture import Decoder
from npu_assets.llm.model.rope import rope_tables
from npu_assets.llm.model.weights import FINAL_NORM, Floats, Layer, Weights

Cache = dict[str, Floats]

_QUERY_ROWS = 256
_RESIDENT_BYTES = 1 << 30


def rms_norm(x: Floats, epsilon: float) -> Floats:
    normed: Floats = x / np.sqrt(np.mean(np.square(x), axis=-1, keepdims=True) + epsilon)
    return normed


def sigmoid(x: Floats) -> Floats:
    result: Floats = 1 / (1 + np.exp(np.minimum(-x, 80)))
    return result


def softmax(x: Floats) -> Floats:
    weights: Floats = np.exp(x - x.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def split_heads(x: Floats, decoder: Decoder) -> Floats:
    """[tokens, heads * size] -> [key heads, heads of each, tokens, size]."""
    return x.reshape(len(x), decoder.kv_heads, -1, decoder.head_size).transpose(1, 2, 0, 3)


def join_heads(x: Floats) -> Floats:
    return x.transpose(2, 0, 1, 3).reshape(x.shape[2], -1)


def turn(x: Floats, cos: Floats, sin: Floats) -> Floats:
    """Apply rotary embeddings; a channel is paired with the one half a head away."""
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def hide_future(scores: Floats) -> Floats:
    """Mask scores whose queries are the last of their keys."""
    queries, keys = scores.shape[-2:]
    return scores + np.triu(np.full((queries, keys), -np.inf, np.float32), keys - queries + 1)


class _Model:
    def __init__(self, checkpoint: Path, context_length: int, *, resident: bool = False) -> None:
        self.weights = Weights(checkpoint)
        self.decoder = decoder = self.weights.decoder
        decoder.check_context(context_length)
        self.cos, self.sin = rope_tables(decoder.config, decoder.head_size, context_length)
        fits = 4 * decoder.layers * decoder.layer_weights <= _RESIDENT_BYTES
        self.layer = cache(self.weights.layer) if resident and fits else self.weights.layer

    def _attend(self, layer: Layer, projected: dict[str, Floats], past: Cache) -> Floats:
        start = past["k"].shape[2] if past else 0
        positions = slice(start, start + len(projected["q"]))
        heads = {name: split_heads(x, self.decoder) for name, x in projected.items()}
        for name in "qk":
            if name in layer.gains:
                heads[name] = rms_norm(heads[name], self.decoder.epsilon) * layer.gains[name]
            heads[name] = turn(heads[name], self.cos[positions], self.sin[positions])
        for name in "kv":
            past[name] = np.concatenate([past[name], heads[name]], 2) if start else heads[name]
        mixed = []
        for row in range(0, len(projected["q"]), _QUERY_ROWS):
            queries = heads["q"][:, :, row : row + _QUERY_ROWS] * self.decoder.head_size**-0.5
            keys, values = (past[name][:, :, : start + row + _QUERY_ROWS] for name in "kv")
            mixed.append(softmax(hide_future(queries @ keys.swapaxes(2, 3))) @ values)
        return join_heads(np.concatenate(mixed, axis=2))

    def run_layer(self, layer: Layer, hidden: Floats, past: Cache | None = None) -> Floats:
        def project(name: str, x: Floats) -> Floats:
            result: Floats = x @ layer.matrices[name].T + layer.biases.get(name, 0)
            return result

        x = rms_norm(hidden, self.decoder.epsilon) * layer.gains["attention"]
        projected = {name: project(name, x) for name in "qkv"}
        hidden = hidden + project("o", self._attend(layer, projected, {} if past is None else past))
        x = rms_norm(hidden, self.decoder.epsilon) * layer.gains["mlp"]
        gate = project("gate", x)
        return hidden + project("down", gate * sigmoid(gate) * project("up", x))

    def logits(self, hidden: Floats) -> Floats:
        x = rms_norm(hidden, self.decoder.epsilon) * self.weights.read(FINAL_NORM)
        logits = np.empty((len(x), self.decoder.vocab_size), np.float32)
        for rows in self.weights.vocabulary_chunks():
            logits[:, rows] = x @ self.weights.read(self.weights.head, rows).T
        return logits


def float_logits(
    checkpoint: Path,
    sequences: Sequence[Sequence[int]],
    rows: Sequence[Sequence[int]],
    context_length: int,
    threads: int = 1,
) -> list[Floats]:
    """For each sequence, the logits [len(rows[i]), vocabulary] at the positions `rows[i]`."""
    model = _Model(checkpoint, context_length)
    states = [model.weights.embed(sequence) for sequence in sequences]
    with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:
        for index in track(range(model.decoder.layers), "Running the float model"):
            states = list(pool.map(partial(model.run_layer, model.layer(index)), states))
        asked = [hidden[list(positions)] for hidden, positions in zip(states, rows, strict=True)]
        logits = model.logits(np.concatenate(asked))
    return np.split(logits, np.cumsum([len(x) for x in asked])[:-1])


def float_trace(checkpoint: Path, tokens: Sequence[int], context_length: int) -> Iterator[Floats]:
    """The embedded tokens, the hidden state after each layer, and last the logits."""
    model = _Model(checkpoint, context_length)
    yield (hidden := model.weights.embed(tokens))
    for index in range(model.decoder.layers):
        with threadpool_limits(1):
            hidden = model.run_layer(model.layer(index), hidden)
        yield hidden
    with threadpool_limits(1):
        logits = model.logits(hidden)
    yield logits


def greedy(
    checkpoint: Path,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    stop_ids: Collection[int],
    context_length: int,
) -> list[list[int]]:
    """The likeliest continuation of each prompt, without the token that stopped it."""
    model = _Model(checkpoint, context_length, resident=True)
    answers: list[list[int]] = [[] for _ in prompts]
    caches: list[list[Cache]] = [[{} for _ in range(model.decoder.layers)] for _ in prompts]
    unread = {i: list(prompt) for i, prompt in enumerate(prompts)}
    for step in range(max_new_tokens):
        states = {
            i: model.weights.embed(ids)
            for i, ids in unread.items()
            if len(prompts[i]) + step < context_length
        }
        if not states:
            break
        with threadpool_limits(1):
            for index in range(model.decoder.layers):
                layer = model.layer(index)
                states = {i: model.run_layer(layer, x, caches[i][index]) for i, x in states.items()}
            best = model.logits(np.stack([x[-1] for x in states.values()])).argmax(axis=1).tolist()
        unread = {i: [t] for i, t in zip(states, best, strict=True) if t not in stop_ids}
        for i, ids in unread.items():
            answers[i] += ids
    return answers
