"""This module reads samples one at a time, and checks them against the model's inputs."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from npu_assets.base import progress
from npu_assets.base.errors import BuildError, did_you_mean
from npu_assets.boards import images
from npu_assets.boards.interface import Array, describe_tensors, to_stored
from npu_assets.config.boards import Preprocessing
from npu_assets.config.model_files import sample_files
from npu_assets.qnn.metadata import Tensor

Sample = list[Array]
"""A sample has an array for each input, in the input's own type and shape."""

_UNREADABLE_PICTURES: tuple[str, ...] = (
    *(".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".hdr", ".heic", ".heif", ".jp2", ".jxl"),
    *(".nef", ".pfm", ".raw"),
)
_DAMAGE = (ValueError, EOFError, SyntaxError, TokenError, TypeError, RuntimeError)
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class _Stored:
    """This is a .npy file, alone or in an archive, with one sample or a stack of them."""

    label: str
    opener: Callable[[], AbstractContextManager[IO[bytes]]]
    tensor: Tensor

    @contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype]]:
        try:
            with self.opener() as file:
                if np.lib.format.read_magic(file) == (1, 0):
                    header = np.lib.format.read_array_header_1_0(file)
                else:
                    header = np.lib.format.read_array_header_2_0(file)
                yield file, *header
        except (*_DAMAGE, *_ZIP_DAMAGE) as error:
            raise BuildError(
                f"{self.label} is not a whole NumPy array ({error}). Save it again."
            ) from error

    def __len__(self) -> int:
        with self._open() as (_, shape, _, dtype):
            self._check_type(dtype)
        wanted = self.tensor.shape
        if shape == wanted or (wanted[:1] == (1,) and shape == wanted[1:]):
            return 1
        if shape[1:] == wanted and shape[0] >= 0:
            return shape[0]
        if shape and wanted and shape[1:] == wanted[1:] and shape[0] >= wanted[0]:
            return shape[0] // wanted[0]
        is_transposed = sorted(shape[1:]) == sorted(wanted[1:])
        hint = " Are its axes in another order?" if is_transposed else ""
        raise BuildError(
            f"{self.label} has the shape {list(shape)}, but the input '{self.tensor.name}' takes"
            f" {list(wanted)}.{hint} Give one sample of that shape, or stack samples along the"
            " first axis."
        )

    def _check_type(self, dtype: np.dtype) -> None:
        wanted = np.dtype(self.tensor.dtype)
        if self.tensor.scale is not None:
            fits = dtype.kind == "f" or dtype == wanted
        else:
            fits = dtype.kind in ("f" if wanted.kind == "f" else "iub")
        if not fits:
            raise BuildError(
                f"{self.label} holds {dtype.name}, but the input '{self.tensor.name}' takes"
                f" {wanted.name}. Save the values as the model gets them, after preprocessing."
            )

    def __iter__(self) -> Iterator[Array]:
        count, size = len(self), math.prod(self.tensor.shape)
        with self._open() as (file, shape, by_columns, dtype):
            if by_columns:  # samples are interleaved, so there is no reading them one by one
                whole = np.frombuffer(file.read(), dtype).reshape(shape, order="F").ravel()
            for number in range(count):
                if by_columns:
                    values = whole[number * size : (number + 1) * size]
                else:
                    values = np.frombuffer(file.read(size * dtype.itemsize), dtype, size)
                yield self._convert(values.reshape(self.tensor.shape), number)

    def _convert(self, values: Array, number: int) -> Array:
        place = f"Sample {number} of {self.label}"
        if values.dtype.kind != "f":
            stored = values.astype(self.tensor.dtype)
            if not np.array_equal(stored, values):
                raise BuildError(f"{place} does not fit in {self.tensor.dtype}. Correct the data.")
            return stored
        with np.errstate(all="ignore"):
            stored = to_stored(values, self.tensor)
        if not (np.isfinite(values).all() and np.isfinite(stored).all()):
            raise BuildError(f"{place} holds NaN or infinity. Correct or remove that sample.")
        return stored


@contextmanager
def _open_member(archive: Path, name: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(archive) as opened, opened.open(name) as file:
        yield file


def _locate_file(path: Path, tensor: Tensor) -> _Stored:
    return _Stored(str(path), lambda: path.open("rb"), tensor)


def _locate_in_archive(path: Path, inputs: Sequence[Tensor]) -> list[list[_Stored]]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.removesuffix(".npy"): name for name in archive.namelist()}
    except (*_DAMAGE, *_ZIP_DAMAGE) as error:
        raise BuildError(
            f"{path} is not a .npz file, a folder of .npy files or a folder of images. Write the"
            " samples with numpy.savez."
        ) from error
    if len(inputs) == 1 and list(members) == ["arr_0"]:
        members = {inputs[0].name: members["arr_0"]}
    for tensor in inputs:
        if tensor.name not in members:
            raise BuildError(
                f"{path} has no array '{tensor.name}'; it holds {', '.join(members) or 'nothing'}."
                f" Name an array after each input: {describe_tensors(inputs)}."
            )
    return [
        [_Stored(f"'{t.name}' in {path}", partial(_open_member, path, members[t.name]), t)]
        for t in inputs
    ]


def _drop_aliases(found: Sequence[Path]) -> list[Path]:
    """Keep one name for each file of a folder that links lead to more than once."""
    by_place: dict[Path, Path] = {}
    for file in found:
        by_place.setdefault(file.parent.resolve() / file.name, file)
    return list(by_place.values())


def _group_by_input(path: Path, found: list[Path], inputs: Sequence[Tensor]) -> list[list[Path]]:
    if len(inputs) == 1:
        return [_drop_aliases(found)]
    homes = [path / tensor.name.lstrip("/") for tensor in inputs]

    def find_home(file: Path) -> Path | None:
        return next((p for p in (file.with_suffix(""), *file.parents) if p in homes), None)

    columns = []
    for tensor, home in zip(inputs, homes, strict=True):
        mine = _drop_aliases([file for file in found if find_home(file) == home])
        if not mine:
            hint = did_you_mean(tensor.name, (item.stem for item in path.iterdir()))
            raise BuildError(
                f"{path} has no samples for the input '{tensor.name}'.{hint} With several inputs,"
                f" give each a subfolder of its name: {describe_tensors(inputs)}."
            )
        columns.append(mine)
    return columns


def _select_by_suffix(found: Sequence[Path], suffixes: Sequence[str]) -> list[Path]:
    return [file for file in found if file.suffix.lower() in suffixes]


def _drop_companions(others: Sequence[Path], samples: Sequence[Path]) -> list[Path]:
    """Drop each file that lies beside a sample of its name, as a trainer's cache does."""
    names = {file.with_suffix("") for file in samples}
    return [file for file in others if file.with_suffix("") not in names]


def _sort_out(
    path: Path, found: Sequence[Path], *, expects_pictures: bool
) -> tuple[list[Path], list[Path]]:
    """Return the arrays or else the pictures, and refuse what may be a further sample.

    Arrays beside the pictures that the entry expects are a trainer's caches or labels.
    """
    arrays, pictures = _select_by_suffix(found, [".npy"]), _select_by_suffix(found, images.SUFFIXES)
    unreadable = (*_UNREADABLE_PICTURES, ".npz")
    if pictures and expects_pictures:
        arrays, unreadable = [], _UNREADABLE_PICTURES
    elif arrays:
        pictures = []
    if unread := _drop_companions(_select_by_suffix(found, unreadable), arrays or pictures):
        raise BuildError(
            f"{unread[0]} looks like a sample, but only .npy files and common images are read from"
            " a folder. Convert such files or move them out; name a .npz file by itself."
        )
    if not (arrays or pictures):
        raise BuildError(f"{path} holds no .npy files and no images. Name a folder that does.")
    return arrays, pictures


class Samples:
    """This iterable reads the samples of a NumPy file or of a folder of arrays or images.

    Names, shapes and types are checked at once; values are checked as they are read.
    """

    def __init__(
        self, path: Path, inputs: Sequence[Tensor], preprocessing: Preprocessing | None
    ) -> None:
        self._columns: Sequence[Sequence[_Stored | images.Images]]
        self.left_out: list[Path] = []
        """These files of a folder are no samples, but labels or the like."""
        if path.is_dir():
            self._read_folder(path, inputs, preprocessing)
        elif path.suffix.lower() == ".npy" and len(inputs) == 1:
            self._columns = [[_locate_file(path, inputs[0])]]
        else:
            self._columns = _locate_in_archive(path, inputs)
        counts = [sum(map(len, column)) for column in self._columns]
        if len(set(counts)) > 1 or not counts[0]:
            each = ", ".join(f"{n} for '{t.name}'" for n, t in zip(counts, inputs, strict=True))
            raise BuildError(f"{path} holds samples: {each}. Give each input as many, at least 1.")
        self._count = counts[0]

    def _read_folder(
        self, path: Path, inputs: Sequence[Tensor], preprocessing: Preprocessing | None
    ) -> None:
        found = sample_files(path)
        arrays, pictures = _sort_out(path, found, expects_pictures=preprocessing is not None)
        if pictures:
            prepared = images.Images(path, _drop_aliases(pictures), inputs, preprocessing)
            columns, self._columns = [prepared.paths_in_use], [[prepared]]
        else:
            columns = _group_by_input(path, arrays, inputs)
            pairs = zip(inputs, columns, strict=True)
            self._columns = [[_locate_file(file, tensor) for file in own] for tensor, own in pairs]
        self.left_out = sorted(set(found).difference(*columns))

    def say_what_is_left_out(self) -> None:
        """Tell the user which files of the folder are not read."""
        if self.left_out:
            count, first = len(self.left_out), self.left_out[0]
            progress.say(f"  Files that are not read as samples: {count}, such as {first}")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Sample]:
        streams = [(array for source in column for array in source) for column in self._columns]
        return map(list, zip(*streams, strict=True))

    def pick(self, numbers: Iterable[int]) -> Iterator[Sample]:
        """Return the samples with these numbers, in the order that they are stored."""
        wanted = set(numbers)
        leading = islice(self, max(wanted, default=-1) + 1)
        return (sample for number, sample in enumerate(leading) if number in wanted)
