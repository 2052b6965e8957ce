"""This driver runs a LiteRT model on the CPU or through a delegate."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray


class UnavailableError(Exception):
    """The machine lacks LiteRT, or a delegate's library."""


class Delegate(NamedTuple):
    """A delegate is a library that takes over some operators, and has options of its own."""

    library: str
    options: dict[str, str]
    setting: str
    """The key of the config that names the library."""


def find_placement(
    operators: Sequence[Mapping[str, Any]], outputs: Sequence[int]
) -> tuple[int, list[str]]:
    """Return the number of delegated partitions, and the operators that run outside them.

    LiteRT lists replaced operators too, so only a walk back from the outputs shows which run.
    """
    ordered = sorted(operators, key=lambda operator: operator["op_name"] == "DELEGATE")
    producers = {int(tensor): operator for operator in ordered for tensor in operator["outputs"]}
    running: dict[int, str] = {}
    pending = list(outputs)
    while pending:
        operator = producers.get(int(pending.pop()))
        if operator and operator["index"] not in running:
            running[operator["index"]] = operator["op_name"]
            pending.extend(operator["inputs"])
    undelegated = sorted(name for name in running.values() if name != "DELEGATE")
    return len(running) - len(undelegated), undelegated


def _create_interpreter(model: Path, delegate: Delegate | None) -> Any:
    try:
        from ai_edge_litert import interpreter as litert
    except ImportError:
        raise UnavailableError("ai-edge-litert is not installed. Install it.") from None
    if not delegate:
        return litert.Interpreter(str(model))
    try:
        loaded = litert.load_delegate(delegate.library, delegate.options)
    except (OSError, ValueError, AttributeError) as error:
        raise UnavailableError(
            f"{delegate.library} does not load ({' '.join(str(error).split())}). Install it, or"
            f" correct {delegate.setting} or validation.delegates."
        ) from None
    return litert.Interpreter(
        str(model),
        experimental_delegates=[loaded],
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )


class Interpreter:
    """This is a loaded LiteRT model. With no delegate, LiteRT applies XNNPACK."""

    def __init__(self, model: Path, delegate: Delegate | None) -> None:
        self._model = _create_interpreter(model, delegate)
        self._model.allocate_tensors()
        self._inputs = [tensor["index"] for tensor in self._model.get_input_details()]
        self._outputs = [tensor["index"] for tensor in self._model.get_output_details()]
        operators = self._model._get_ops_details()
        self.partitions, self.undelegated = find_placement(operators, self._outputs)

    def run(self, sample: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Return the model's outputs for one sample."""
        for index, values in zip(self._inputs, sample, strict=True):
            self._model.set_tensor(index, values)
        self._model.invoke()
        return [self._model.get_tensor(index) for index in self._outputs]
