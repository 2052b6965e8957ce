"""The float32 model, exactly as the checkpoint defines it, run a layer at a time.

BLAS is held to one thread, because its idle threads spin, which stalls a host with busy cores.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from npu_assets.base.progress import track
from npu_assets.models.architecture import Activation, Decoder, LayerSpec
from npu_assets.models.rope import Tables
from npu_assets.models.tensors import FINAL_NORM, HEAD, Floats
from npu_assets.models.weights import Layer, Weights

Cache = dict[str, Floats]

_GELU = 2 * math.sqrt(2 / math.pi)
_QUERY_ROWS = 256
_RESIDENT_BYTES = 1 << 30


def rms_norm(x: Floats, epsilon: float) -> Floats:
    normed: Floats = x / np.sqrt(np.mean(np.square(x), axis=-1, keepdims=True) + epsilon)
    return normed


def sigmoid(x: Floats) -> Floats:
    result: Floats = 1 / (1 + np.exp(np.clip(-x, -np.inf, 80)))
    return result


def activate(x: Floats, kind: Activation) -> Floats:
    """Both are x times a sigmoid: (1 + tanh(u)) / 2 is the sigmoid of 2u."""
    result: Floats = x * sigmoid(x if kind == "silu" else _GELU * x * (1 + 0.044715 * x * x))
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
    """Turn as many channels as the tables cover. Each is paired with the one half of those away."""
    first, second, rest = np.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def hide(scores: Floats, window: int | None) -> Floats:
    """Mask the future, and all before the window. The queries are the last of the keys."""
    queries, keys = scores.shape[-2:]
    age = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    return scores + np.where((age >= 0) & (age < (window or keys)), 0, -np.inf).astype(np.float32)


def tables_of(spec: LayerSpec, length: int) -> Tables:
    """With no RoPE, tables that turn no channel."""
    nothing = np.empty((length, 0), np.float32)
    return spec.rope.tables(length) if spec.rope else (nothing, nothing)


class _Model:
    def __init__(self, checkpoint: Path, context_length: int, *, resident: bool = False) -> None:
        self.weights = Weights(checkpoint)
        self.decoder = decoder = self.weights.decoder
        self._tables = cache(lambda index: tables_of(decoder.specs[index], context_length))
        fits = 4 * decoder.layers * decoder.layer_weights <= _RESIDENT_BYTES
        self.layer = cache(self.weights.layer) if resident and fits else self.weights.layer

    def _attend(
        self, index: int, layer: Layer, projected: dict[str, Floats], past: Cache
    ) -> Floats:
        spec, (cos, sin) = self.decoder.specs[index], self._tables(index)
        start = past["k"].shape[2] if past else 0
        positions = slice(start, start + len(projected["q"]))
        heads = {name: split_heads(x, self.decoder) for name, x in projected.items()}
        for name in "qk":
            if name in layer.gains:
                heads[name] = rms_norm(heads[name], self.decoder.epsilon) * layer.gains[name]
            heads[name] = turn(heads[name], cos[positions], sin[positions])
        for name in "kv":
            past[name] = np.concatenate([past[name], heads[name]], 2) if start else heads[name]
        mixed = []
        for row in range(0, len(projected["q"]), _QUERY_ROWS):
            queries = heads["q"][:, :, row : row + _QUERY_ROWS] * spec.score_scale
            keys, values = (past[name][:, :, : start + row + _QUERY_ROWS] for name in "kv")
            mixed.append(softmax(hide(queries @ keys.swapaxes(2, 3), spec.window)) @ values)
        return join_heads(np.concatenate(mixed, axis=2))

    def run_layer(
        self, index: int, layer: Layer, hidden: Floats, past: Cache | None = None
    ) -> Floats:
        spec = self.decoder.specs[index]

        def project(name: str, x: Floats) -> Floats:
            result: Floats = x @ layer.matrices[name].T + layer.biases.get(name, 0)
            return result

        def norm(name: str, x: Floats) -> Floats:
            return (
                rms_norm(x, self.decoder.epsilon) * layer.gains[name] if name in layer.gains else x
            )

        x = norm("attention", hidden)
        projected = {name: project(name, x) for name in "qkv"}
        x = self._attend(index, layer, projected, {} if past is None else past)
        hidden = hidden + spec.branch_scale * norm("o", project("o", x))
        x = norm("mlp", hidden)
        x = activate(project("gate", x), spec.activation) * project("up", x)
        return hidden + spec.branch_scale * norm("down", project("down", x))

    def logits(self, hidden: Floats) -> Floats:
        x = rms_norm(hidden, self.decoder.epsilon) * self.weights.gain(FINAL_NORM)
        x *= self.decoder.logit_scale
        logits = np.empty((len(x), self.decoder.vocab_size), np.float32)
        for rows in self.weights.vocabulary_chunks():
            logits[:, rows] = x @ self.weights.read(HEAD, rows).T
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
            states = list(pool.map(partial(model.run_layer, index, model.layer(index)), states))
        asked = [hidden[list(positions)] for hidden, positions in zip(states, rows, strict=True)]
        logits = model.logits(np.concatenate(asked))
    return np.split(logits, np.cumsum([len(x) for x in asked])[:-1])


def float_trace(checkpoint: Path, tokens: Sequence[int], context_length: int) -> Iterator[Floats]:
    """The embedded tokens, the hidden state after each layer, and last the logits."""
    model = _Model(checkpoint, context_length)
    yield (hidden := model.weights.embed(tokens))
    for index in range(model.decoder.layers):
        with threadpool_limits(1):
            hidden = model.run_layer(index, model.layer(index), hidden)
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
                states = {
                    i: model.run_layer(index, layer, x, caches[i][index]) for i, x in states.items()
                }
            best = model.logits(np.stack([x[-1] for x in states.values()])).argmax(axis=1).tolist()
        unread = {i: [t] for i, t in zip(states, best, strict=True) if t not in stop_ids}
        for i, ids in unread.items():
            answers[i] += ids
    return answers
