"""The blocks of a plain transformer in float32, for the references of Whisper and the towers."""

import numpy as np
from scipy.special import ndtr

from npu_assets.models import functions, reference
from npu_assets.models.rope import Tables
from npu_assets.models.tensors import Floats
from npu_assets.models.transformer import Activation, Attention, Linear, Mlp, Norm


def project(x: Floats, linear: Linear) -> Floats:
    """Apply a linear layer to each row."""
    result: Floats = x @ linear.weight.T + linear.bias
    return result


def normalize(x: Floats, norm: Norm) -> Floats:
    """Apply a LayerNorm or an RMSNorm to each row."""
    centred = x - x.mean(axis=-1, keepdims=True) if norm.subtracts_mean else x
    result: Floats = functions.rms_norm(centred, norm.epsilon) * norm.weight + norm.bias
    return result


def activate(x: Floats, activation: Activation) -> Floats:
    """Apply SiLU, GELU or its tanh form."""
    if activation != "gelu":
        return functions.activate(x, activation)
    result: Floats = x * ndtr(x)
    return result


def split_heads(x: Floats, heads: int) -> Floats:
    """Arrange [rows, channels] as [heads, rows, head size]."""
    return x.reshape(len(x), heads, -1).swapaxes(0, 1)


def apply_rope(x: Floats, heads: int, tables: Tables) -> Floats:
    """Apply RoPE to each head of [rows, channels]."""
    return reference.apply_rope(split_heads(x, heads), *tables).swapaxes(0, 1).reshape(x.shape)


def attend(
    block: Attention, queries: Floats, keys: Floats, values: Floats, mask: Floats | None = None
) -> Floats:
    """Return what attention adds to the residual stream. `mask` is added to each head's scores."""
    outputs = []
    by_head = (split_heads(x, block.heads) for x in (queries, keys, values))
    for head_queries, head_keys, head_values in zip(*by_head, strict=True):
        scores = (head_queries * block.head_size**-0.5) @ head_keys.T
        outputs.append(functions.softmax(scores if mask is None else scores + mask) @ head_values)
    return project(np.concatenate(outputs, axis=1), block.output)


def run_attention(
    block: Attention, hidden: Floats, rope: Tables | None = None, mask: Floats | None = None
) -> Floats:
    """Return the residual stream after a block in which its rows attend to each other."""
    x = normalize(hidden, block.norm)
    queries, keys = project(x, block.query), project(x, block.key)
    if rope:
        queries, keys = apply_rope(queries, block.heads, rope), apply_rope(keys, block.heads, rope)
    result: Floats = hidden + attend(block, queries, keys, project(x, block.value), mask)
    return result


def run_mlp(block: Mlp, hidden: Floats) -> Floats:
    """Return the residual stream after an MLP block."""
    x = normalize(hidden, block.norm)
    inner = activate(project(x, block.gate or block.up), block.activation)
    if block.gate:
        inner *= project(x, block.up)
    result: Floats = hidden + project(inner, block.down)
    return result


def unfold(x: Floats, stride: int) -> Floats:
    """Lay the three rows that a padded convolution takes at each step side by side."""
    padded = np.pad(x, ((1, 1), (0, 0)))
    return np.concatenate([padded[start : start + len(x) : stride] for start in range(3)], axis=1)
