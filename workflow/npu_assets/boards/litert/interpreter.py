"""This module runs a .tflite model on the CPU, through XNNPACK."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.boards.interface import Array
from npu_assets.boards.litert import packages


def _summarize_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


class Runner:
    """A runner uses one thread, so that results repeat. With `keep_all`, any tensor can be read."""

    def __init__(
        self, environment: Path, model: Path, *, keep_all: bool = False, xnnpack: bool = True
    ) -> None:
        packages.attach(environment)
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        warnings.filterwarnings("ignore", ".*experimental_preserve_all_tensors")
        kernels = (
            OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        )
        try:
            self._interpreter = Interpreter(
                str(model),
                num_threads=1,
                experimental_preserve_all_tensors=keep_all,
                experimental_op_resolver_type=kernels,
            )
            self._interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            raise BuildError(
                f"LiteRT cannot load {model.name}: {_summarize_error(error)}. Convert the model"
                " again, with builtin operators only."
            ) from None
        self._inputs = [tensor["index"] for tensor in self._interpreter.get_input_details()]
        self._outputs = [tensor["index"] for tensor in self._interpreter.get_output_details()]

    def __call__(self, sample: Sequence[Array]) -> list[Array]:
        """Run one sample, and return the model's outputs."""
        try:
            for index, values in zip(self._inputs, sample, strict=True):
                self._interpreter.set_tensor(index, values)
            self._interpreter.invoke()
        except (RuntimeError, ValueError) as error:
            raise BuildError(
                f"The model fails on a sample: {_summarize_error(error)}. Check the data."
            ) from None
        return [self.read_tensor(index) for index in self._outputs]

    def list_shapes(self) -> dict[int, list[int]]:
        """Return the shape that each tensor has in the loaded model, by its index."""
        details = self._interpreter.get_tensor_details()
        return {tensor["index"]: tensor["shape"].tolist() for tensor in details}

    def read_tensor(self, index: int) -> Array:
        """Return the values that the tensor at this index had in the last run."""
        values: Array = self._interpreter.get_tensor(index)
        return values
