"""The role of each input and output of a graph. This is the one place that reads it from a name."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from npu_assets.qnn.metadata import Tensor
from npu_assets.qnn.tensor_names import (
    CACHE_KINDS,
    COS,
    DEEPSTACK,
    EMBEDDINGS,
    LOGITS,
    MASK,
    RUNNING_KINDS,
    SIN,
    SLIDING,
    TOKEN_IDS,
    StateKind,
    name_state,
)

Role = Literal[
    "token_ids",
    "embeddings",
    "deepstack",
    "hidden",
    "mask",
    "rope_cos",
    "rope_sin",
    "logits",
    "state",
]

POSITIONAL_ROLES: tuple[Role, ...] = ("mask", "rope_cos", "rope_sin")

_NAMES: dict[Role, str] = {
    "token_ids": TOKEN_IDS,
    "embeddings": EMBEDDINGS,
    "logits": LOGITS,
    "mask": MASK,
    "rope_cos": COS,
    "rope_sin": SIN,
}
_ROLES = {name: role for role, name in _NAMES.items()}
_STATE_LAYER = re.compile(r".*_(\d{1,6})_(?:in|out)")


class StateId(NamedTuple):
    """This id says which state of which layer a port carries."""

    kind: StateKind
    layer: int

    @property
    def is_cache(self) -> bool:
        """Whether it is a part of the KV cache, and not running state."""
        return self.kind in CACHE_KINDS


class Port(Tensor):
    """A port is an input or output of a graph, with its role."""

    role: Role
    prefix: str = ""
    """A mask or RoPE table for sliding-window layers has `SLIDING` here."""
    state: StateId | None = None

    @property
    def is_positional(self) -> bool:
        """Whether it is a mask or a RoPE table."""
        return self.role in POSITIONAL_ROLES


@dataclass(frozen=True)
class State:
    """State is what one layer carries from one call of its graph to the next."""

    kind: StateKind
    layer: int
    read: Port
    write: Port | None
    """A graph that only reads the state has none."""


def slot_axis(kind: StateKind) -> int:
    """Return the axis along which the KV cache's slots run.

    Keys are [heads, 1, head size, slots], and values are [heads, 1, slots, head size].
    """
    return 3 if kind == "key" else 2


def name_port(role: Role, prefix: str = "") -> str:
    """Return the name that a port of this role has, for a message about its absence."""
    return prefix + _NAMES[role]


def _find_state(name: str) -> StateId | None:
    if not (numbered := _STATE_LAYER.fullmatch(name)):
        return None
    states = (StateId(kind, int(numbered[1])) for kind in (*CACHE_KINDS, *RUNNING_KINDS))
    return next((state for state in states if name in name_state(*state)), None)


def assign_role(tensor: Tensor) -> Port:
    """Return the tensor as a port. One of no known name passes a hidden state between parts."""
    fields = dict(tensor)
    if state := _find_state(tensor.name):
        return Port(**fields, role="state", state=state)
    if role := _ROLES.get(tensor.name):
        return Port(**fields, role=role)
    if tensor.name.removeprefix(DEEPSTACK).isdecimal() and tensor.name.startswith(DEEPSTACK):
        return Port(**fields, role="deepstack")
    role = _ROLES.get(tensor.name.removeprefix(SLIDING))
    if role and role in POSITIONAL_ROLES:
        return Port(**fields, role=role, prefix=SLIDING)
    return Port(**fields, role="hidden")
