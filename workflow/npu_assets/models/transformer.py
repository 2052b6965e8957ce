"""The weights of a plain pre-norm transformer, as Whisper and the vision towers have them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from npu_assets.base.errors import BuildError
from npu_assets.config.model_files import ADAPTER_CONFIG
from npu_assets.models.adapter import Adapter
from npu_assets.models.families.family import Config, CountError, read_count
from npu_assets.models.tensors import ALL, Floats
from npu_assets.models.weights import find_stored

Activation = Literal["gelu", "gelu_tanh", "silu"]

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
}
_ONE_MODEL = "Check that config.json and the weights belong to one model."


@dataclass(frozen=True)
class Linear:
    """A linear layer has a weight, [outputs, inputs], and a bias, which may be all zeros."""

    weight: Floats
    bias: Floats

    def scale_outputs(self, factors: Floats) -> "Linear":
        """Return the layer that multiplies each of this one's outputs by its factor."""
        return Linear(self.weight * factors[:, None], self.bias * factors)


@dataclass(frozen=True)
class Norm:
    """This is a LayerNorm, or an RMSNorm if it does not subtract the mean."""

    weight: Floats
    bias: Floats
    epsilon: float
    subtracts_mean: bool = True


@dataclass(frozen=True)
class Attention:
    """This block is multi-head attention behind its norm."""

    norm: Norm
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    heads: int

    @property
    def head_size(self) -> int:
        """The number of channels in a head."""
        return len(self.query.weight) // self.heads


@dataclass(frozen=True)
class Mlp:
    """This block is an MLP behind its norm. With a `gate`, the activation is of that."""

    norm: Norm
    up: Linear
    down: Linear
    activation: Activation
    gate: Linear | None = None


def read_size(config: Config, key: str, path: Path) -> int:
    """Return a size from config.json, and refuse one that is no positive whole number."""
    try:
        return read_count(config, key)
    except CountError as error:
        raise BuildError(f"{path}: {error}.") from None


def read_activation(config: Config, key: str, path: Path) -> Activation:
    """Return the activation that config.json names, or refuse it."""
    named = str(config.get(key))
    if named not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise BuildError(f"{path}: {key} '{named}' is not supported. Only {known} are.")
    return _ACTIVATIONS[named]


class TensorReader:
    """This reads a checkpoint's tensors by name, in float32 and with any adapter merged in."""

    def __init__(self, checkpoint: Path, tied: Mapping[str, str] | None = None) -> None:
        """`tied` maps tensors to those they are stored as. PEFT unties any that it trains."""
        self._checkpoint, self._stored = checkpoint, find_stored(checkpoint)
        for name, stored_as in (tied or {}).items():
            if stored_as in self._stored:
                self._stored.setdefault(name, self._stored[stored_as])
        self._adapter = Adapter(checkpoint) if (checkpoint / ADAPTER_CONFIG).exists() else None
        if self._adapter:
            self._stored |= self._adapter.saved

    def check_adapter(self) -> None:
        """Refuse an adapter for another model."""
        if self._adapter:
            self._adapter.check({name: stored.shape for name, stored in self._stored.items()})

    def read(self, name: str, *shape: int) -> Floats:
        """Return a tensor, and refuse one that is missing or has another shape."""
        if name not in self._stored:
            raise BuildError(f"{self._checkpoint} lacks the tensor {name}. {_ONE_MODEL}")
        stored = self._stored[name]
        if stored.shape != shape:
            found = f"{stored} has shape {list(stored.shape)}, not {list(shape)}."
            raise BuildError(f"{found} {_ONE_MODEL}")
        if self._adapter:
            return self._adapter.read_merged(name, stored.read, ALL)
        return stored.read()

    def read_linear(self, module: str, outputs: int, *inputs: int, biased: bool = True) -> Linear:
        """Return a linear module, or a convolution with the axes of its `inputs` flattened."""
        weight = self.read(f"{module}.weight", outputs, *inputs).reshape(outputs, -1)
        bias = self.read(f"{module}.bias", outputs) if biased else np.zeros(outputs, np.float32)
        return Linear(weight, bias)

    def read_layer_norm(self, module: str, size: int, epsilon: float) -> Norm:
        """Return a LayerNorm module."""
        return Norm(self.read(f"{module}.weight", size), self.read(f"{module}.bias", size), epsilon)

    def read_rms_norm(self, module: str, size: int, epsilon: float) -> Norm:
        """Return an RMSNorm module."""
        weight = self.read(f"{module}.weight", size)
        return Norm(weight, np.zeros_like(weight), epsilon, subtracts_mean=False)
