"""Float arithmetic that gives the same bits with any thread count, on any x86-64 CPU with AVX2.

BLAS and NumPy choose kernels by CPU and divide work by thread count, and both change the order
of sums. So calibration runs in a process held to the AVX2 kernels and one BLAS thread, and is
spread over our own threads in pieces whose size never varies.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from npu_assets.base.isolation import KEEP_FREED
from npu_assets.base.progress import say
from npu_assets.models.tensors import Floats

T = TypeVar("T")
U = TypeVar("U")
Number = TypeVar("Number", bound=np.generic)

_TILE = 512
_STRIP = 32
_AVX2_KERNELS = {
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_ENABLE_CPU_FEATURES": "X86_V3",
    "NPY_DISABLE_CPU_FEATURES": "",
}


def pin_kernels() -> dict[str, str]:
    """Return the variables that pin the kernels of a child process, whose libraries read them."""
    common = {"OPENBLAS_NUM_THREADS": "1", **KEEP_FREED}
    if {"avx2", "fma", "bmi2"} <= set(Path("/proc/cpuinfo").read_text().split()):
        return common | _AVX2_KERNELS
    say("This CPU has no AVX2, so the quantised weights can differ from another host's.")
    return common


def split_into_tiles(length: int, size: int = _TILE) -> list[slice]:
    """Cut a length into slices of one size, and a shorter last one."""
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def copy_transposed(x: NDArray[Number]) -> NDArray[Number]:
    """Return a contiguous copy of x.T, made in strips that stay in the CPU's cache."""
    result = np.empty(x.shape[::-1], x.dtype)
    for rows in split_into_tiles(len(x), _STRIP):
        result[:, rows] = x[rows].T
    return result


def round_and_saturate(x: Floats, bits: int) -> Floats:
    """Return the nearest values that signed integers of this many bits can hold."""
    highest = (1 << bits - 1) - 1
    rounded: Floats = np.rint(x)
    return rounded.clip(-highest - 1, highest, out=rounded)


class Workers:
    """Workers are threads whose number changes no result.

    The caller is one of them: it does whatever the others have not begun. So work that was started
    earlier never holds up a `map`, and a function may use the workers itself.
    """

    def __init__(self, threads: int) -> None:
        self._others = ThreadPoolExecutor(threads - 1) if threads > 1 else None

    def start(self, function: Callable[[T], U], items: Iterable[T]) -> Callable[[], list[U]]:
        """Give idle threads work. Call the result, once, to finish it and get its values."""
        calls = [partial(function, item) for item in items]
        # By number, so that once `calls` is cleared, nothing here keeps their arrays alive.
        tasks: list[Future[U]] = [
            self._others.submit(lambda i: calls[i](), i) if self._others else Future()
            for i in range(len(calls))
        ]

        def finish() -> list[U]:
            own = {i: calls[i]() for i, task in enumerate(tasks) if task.cancel()}
            values = [own[i] if i in own else task.result() for i, task in enumerate(tasks)]
            calls.clear()
            return values

        return finish

    def map(self, function: Callable[[T], U], items: Iterable[T]) -> list[U]:
        """Call `function` on each item, and return the results in order."""
        return self.start(function, items)()

    def add_product(self, total: Floats, left: Floats, right: Floats) -> None:
        """Add left @ right to `total`."""

        def add(rows: slice) -> None:
            total[rows] += left[rows] @ right

        self.map(add, split_into_tiles(len(total)))

    def add_gram(self, total: Floats, x: Floats) -> None:
        """Add x.T @ x to `total` at half the cost, and leave the upper triangle to `mirror`."""

        def add(rows: slice) -> None:
            total[rows, : rows.stop] += x[:, rows].T @ x[:, : rows.stop]

        self.map(add, reversed(split_into_tiles(len(total))))

    def mirror(self, total: Floats) -> None:
        """Fill the upper triangle of a symmetric matrix from the lower one."""

        def copy(rows: slice) -> None:
            total[: rows.start, rows] = copy_transposed(total[rows, : rows.start])

        self.map(copy, split_into_tiles(len(total)))
