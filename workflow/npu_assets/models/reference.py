"""The float32 model, exactly as the checkpoint defines it, run a layer at a time.

BLAS is held to one thread, because its idle threads spin, which stalls a host with busy cores.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from npu_assets.base.progress import track
from npu_assets.models.architecture import Decoder, LayerSpec
from npu_assets.models.functions import activate, rms_norm, sigmoid, softmax
from npu_assets.models.image_rows import ImageRows
from npu_assets.models.mixers import GatedDeltaSpec, Mamba2Spec, ShortConvSpec
from npu_assets.models.reference_mixers import Past, mix_gated_delta, mix_mamba2, mix_short_conv
from npu_assets.models.rope import Tables
from npu_assets.models.tensors import FINAL_NORM, HEAD, Floats
from npu_assets.models.weights import Layer, Weights
from npu_assets.models.wrapped_decoders import get_rope_axes

_QUERY_ROWS = 256
_RESIDENT_BYTES = 1 << 30


def split_heads(x: Floats, decoder: Decoder) -> Floats:
    """Arrange [tokens, channels] as [KV heads, heads of each, tokens, head size]."""
    return x.reshape(len(x), decoder.kv_heads, -1, decoder.head_size).transpose(1, 2, 0, 3)


def join_heads(x: Floats) -> Floats:
    """Undo `split_heads`."""
    return x.transpose(2, 0, 1, 3).reshape(x.shape[2], -1)


def apply_rope(x: Floats, cos: Floats, sin: Floats) -> Floats:
    """Apply RoPE to the channels that the tables cover, pairing one half with the other."""
    first, second, rest = np.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def apply_causal_mask(scores: Floats, sliding_window: int | None) -> Floats:
    """Set the scores of future keys, and of keys outside the sliding window, to minus infinity.

    The queries are at the positions of the last keys.
    """
    queries, keys = scores.shape[-2:]
    age = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    is_visible = (age >= 0) & (age < (sliding_window or keys))
    return scores + np.where(is_visible, 0, -np.inf).astype(np.float32)


def make_rope_tables(spec: LayerSpec, length: int) -> Tables:
    """Return a layer's cosines and sines. Without RoPE, they cover no channel."""
    nothing = np.empty((length, 0), np.float32)
    return spec.rope.tables(length) if spec.rope else (nothing, nothing)


class _Model:
    def __init__(self, checkpoint: Path, context_length: int, *, resident: bool = False) -> None:
        self.weights = Weights(checkpoint)
        self.decoder = decoder = self.weights.decoder
        self._tables = cache(lambda index: make_rope_tables(decoder.specs[index], context_length))
        fits = 4 * decoder.all_layer_weights <= _RESIDENT_BYTES
        self.layer = (
            cache(self.weights.read_layer) if resident and fits else self.weights.read_layer
        )

    def embed(self, tokens: Sequence[int], images: ImageRows | None) -> Floats:
        embedded = self.weights.embed(tokens)
        return images.embed(embedded) if images else embedded

    def _choose_tables(self, index: int, images: ImageRows | None) -> Tables:
        axes, tables = get_rope_axes(self.decoder.config), self._tables(index)
        return images.select_rope_rows(tables, axes) if images and axes else tables

    def _attend(
        self, index: int, layer: Layer, projected: dict[str, Floats], past: Past, tables: Tables
    ) -> Floats:
        spec, (cos, sin) = self.decoder.specs[index], tables
        start = past["k"].shape[2] if past else 0
        positions = slice(start, start + len(projected["q"]))
        heads = {name: split_heads(projected[name], self.decoder) for name in "qkv"}
        for name in "qk":
            if name in layer.norm_weights:
                heads[name] = rms_norm(heads[name], self.decoder.epsilon) * layer.norm_weights[name]
            heads[name] = apply_rope(heads[name], cos[positions], sin[positions])
        for name in "kv":
            past[name] = np.concatenate([past[name], heads[name]], 2) if start else heads[name]
        mixed = []
        for row in range(0, len(projected["q"]), _QUERY_ROWS):
            queries = heads["q"][:, :, row : row + _QUERY_ROWS] * spec.score_scale
            keys, values = (past[name][:, :, : start + row + _QUERY_ROWS] for name in "kv")
            scores = apply_causal_mask(queries @ keys.swapaxes(2, 3), spec.sliding_window)
            mixed.append(softmax(scores) @ values)
        joined = join_heads(np.concatenate(mixed, axis=2))
        return joined * sigmoid(projected["o_gate"]) if "o_gate" in projected else joined

    def _mix(
        self, index: int, layer: Layer, projected: dict[str, Floats], past: Past, tables: Tables
    ) -> Floats:
        spec, epsilon = self.decoder.specs[index], self.decoder.epsilon
        match spec.mixer:
            case ShortConvSpec():
                return mix_short_conv(layer, projected, past)
            case GatedDeltaSpec():
                return mix_gated_delta(spec.mixer, layer, projected, past, spec.activation, epsilon)
            case Mamba2Spec():
                return mix_mamba2(spec.mixer, layer, projected, past, spec.activation, epsilon)
        return self._attend(index, layer, projected, past, tables)

    def run_layer(
        self,
        index: int,
        layer: Layer,
        hidden: Floats,
        images: ImageRows | None = None,
        past: Past | None = None,
    ) -> Floats:
        spec, tables = self.decoder.specs[index], self._choose_tables(index, images)
        if images and not past:
            hidden = images.add_deepstack(hidden, index)

        def project(name: str, x: Floats) -> Floats:
            result: Floats = x @ layer.matrices[name].T + layer.biases.get(name, 0)
            return result

        def norm(name: str, x: Floats) -> Floats:
            if name not in layer.norm_weights:
                return x
            return rms_norm(x, self.decoder.epsilon) * layer.norm_weights[name]

        x = norm("attention", hidden)
        names, writer = spec.mixer.list_matrices(self.decoder.hidden_size), spec.mixer.writer
        projected = {name: project(name, x) for name in names if name != writer}
        x = self._mix(index, layer, projected, {} if past is None else past, tables)
        hidden = hidden + spec.branch_scale * norm(writer, project(writer, x))
        x = norm("mlp", hidden)
        x = activate(project("gate", x), spec.activation) * project("up", x)
        return hidden + spec.branch_scale * norm("down", project("down", x))

    def logits(self, hidden: Floats) -> Floats:
        x = rms_norm(hidden, self.decoder.epsilon) * self.weights.read_norm_weight(FINAL_NORM)
        x *= self.decoder.logit_scale
        logits = np.empty((len(x), self.decoder.vocab_size), np.float32)
        for rows in self.weights.vocabulary_chunks():
            logits[:, rows] = x @ self.weights.read(HEAD, rows).T
        return logits


def compute_float_logits(
    checkpoint: Path,
    sequences: Sequence[Sequence[int]],
    rows: Sequence[Sequence[int]],
    context_length: int,
    threads: int = 1,
    *,
    images: Sequence[ImageRows | None] = (),
) -> list[Floats]:
    """Return the logits [len(rows[i]), vocabulary] of each sequence i at positions `rows[i]`."""
    model = _Model(checkpoint, context_length)
    images = images or [None] * len(sequences)
    states = list(map(model.embed, sequences, images))
    with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:
        for index in track(range(model.decoder.layers), "Running the float model"):
            run_layer = partial(model.run_layer, index, model.layer(index))
            states = list(pool.map(run_layer, states, images))
        asked = [hidden[list(positions)] for hidden, positions in zip(states, rows, strict=True)]
        logits = model.logits(np.concatenate(asked))
    return np.split(logits, np.cumsum([len(x) for x in asked])[:-1])


def trace_float_model(
    checkpoint: Path, tokens: Sequence[int], context_length: int
) -> Iterator[Floats]:
    """Yield the embedded tokens, the hidden state after each layer, and last the logits."""
    model = _Model(checkpoint, context_length)
    hidden = model.weights.embed(tokens)
    yield hidden
    for index in range(model.decoder.layers):
        with threadpool_limits(1):
            hidden = model.run_layer(index, model.layer(index), hidden)
        yield hidden
    with threadpool_limits(1):
        logits = model.logits(hidden)
    yield logits


def generate_greedily(
    checkpoint: Path,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    stop_ids: Collection[int],
    context_length: int,
    choosers: Mapping[int, Callable[[Floats], int]] | None = None,
    images: Sequence[ImageRows | None] = (),
) -> list[list[int]]:
    """Return the greedy continuation of each prompt, without the token that stopped it.

    `choosers` holds, by a prompt's place, what chooses its tokens in place of the largest logit.
    """
    model = _Model(checkpoint, context_length, resident=True)
    images = images or [None] * len(prompts)
    answers: list[list[int]] = [[] for _ in prompts]
    caches: list[list[Past]] = [[{} for _ in range(model.decoder.layers)] for _ in prompts]
    unread = {i: list(prompt) for i, prompt in enumerate(prompts)}
    for step in range(max_new_tokens):
        states = {
            i: model.embed(ids, None if step else images[i])
            for i, ids in unread.items()
            if len(prompts[i]) + step < context_length
        }
        if not states:
            break
        with threadpool_limits(1):
            for index in range(model.decoder.layers):
                layer = model.layer(index)
                states = {
                    i: model.run_layer(index, layer, x, images[i], caches[i][index])
                    for i, x in states.items()
                }
            logits = model.logits(np.stack([x[-1] for x in states.values()]))
        rows = zip(states, logits, strict=True)
        best = [int((choosers or {}).get(i, np.argmax)(row)) for i, row in rows]
        unread = {i: [t] for i, t in zip(states, best, strict=True) if t not in stop_ids}
        for i, ids in unread.items():
            answers[i] += ids
    return answers
