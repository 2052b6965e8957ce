"""This module preprocesses a folder of images into input tensors."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from npu_assets.base.errors import BuildError
from npu_assets.boards import pictures
from npu_assets.boards.interface import Array, describe_tensors, to_stored
from npu_assets.config.boards import Preprocessing
from npu_assets.qnn.metadata import Tensor

SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".pnm"),
    *(".ppm", ".tga", ".tif", ".tiff", ".webp"),
)
_WHITE = {"uint8": 255, "uint16": 65535}
_BYTE_DIVISORS = (127.5, 255)
_LUMA = np.array([0.299, 0.587, 0.114])  # ITU-R BT.601, as Pillow and OpenCV make grey


def list_image_layouts(shape: Sequence[int]) -> list[str]:
    """Return the image layouts that a tensor of this shape could have."""
    if len(shape) != 4:
        return []
    return [name for name, axis in (("nchw", 1), ("nhwc", 3)) if shape[axis] in (1, 3)]


class Images:
    """This iterable yields batches of images, resized and normalised for the model's input."""

    def __init__(
        self,
        folder: Path,
        paths: Sequence[Path],
        inputs: Sequence[Tensor],
        preprocessing: Preprocessing | None,
    ) -> None:
        if preprocessing is None:
            raise BuildError(
                f"{folder} holds images, so the entry must say how they become inputs. Add, for"
                " example, `preprocessing: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224,"
                " 0.225]}`."
            )
        layouts = [
            n for n in list_image_layouts(inputs[0].shape) if preprocessing.layout in (None, n)
        ]
        if len(inputs) != 1 or not layouts:
            raise BuildError(
                f"{folder} holds images, which need one {preprocessing.layout or 'NCHW or NHWC'}"
                f" input with 1 or 3 channels; the model takes {describe_tensors(inputs)}. Give the"
                " samples as a .npz file."
            )
        if len(layouts) > 1:
            raise BuildError(
                f"{describe_tensors(inputs)} fits both layouts. Set preprocessing.layout."
            )
        self._pages = [(path, n) for path in paths for n in range(pictures.count_pages(path))]
        self._tensor, self._how = inputs[0], preprocessing
        self._planar = layouts == ["nchw"]
        axes = (0, 2, 3, 1) if self._planar else (0, 1, 2, 3)
        self._batch, self._height, self._width, self._channels = (inputs[0].shape[a] for a in axes)
        for key, values in (("mean", preprocessing.mean), ("std", preprocessing.std)):
            if len(values) not in (1, self._channels):
                raise BuildError(
                    f"preprocessing.{key} has {len(values)} numbers, and the input"
                    f" {self._channels} channels. Give one number, or one for each channel."
                )

    def __len__(self) -> int:
        return len(self._pages) // self._batch

    @property
    def paths_in_use(self) -> list[Path]:
        """These are the files that are read. The last ones may be too few to fill a batch."""
        return [path for path, _ in self._pages[: len(self) * self._batch]]

    def _resize(self, image: Image.Image) -> Array:
        size = (self._width, self._height)
        if self._how.resize == "stretch":
            return np.asarray(image.resize(size, Image.Resampling.BILINEAR))
        border = (1 - self._how.crop_fraction) / 2
        return np.asarray(ImageOps.fit(image, size, Image.Resampling.BILINEAR, bleed=border))

    def _fit(self, pixels: Array) -> Array:
        """Give a picture the input's size and channels."""
        if pixels.dtype == np.uint8:
            image = Image.fromarray(pixels).convert("RGB" if self._channels == 3 else "L")
            fitted = np.atleast_3d(self._resize(image))
        else:
            if pixels.shape[2] > self._channels:
                pixels = (pixels @ _LUMA)[..., None]
            planes = np.moveaxis(pixels, 2, 0).astype(np.float32)
            fitted = np.dstack([self._resize(Image.fromarray(plane)) for plane in planes])
            fitted = np.broadcast_to(fitted, (self._height, self._width, self._channels))
        return fitted[..., ::-1] if self._how.channels == "bgr" else fitted

    def _convert_to_integers(self, path: Path, pixels: Array) -> Array:
        """Return the pixels as they are, or 16-bit ones scaled to bytes for a uint8 input."""
        fitted, limits = self._fit(pixels), np.iinfo(self._tensor.dtype)
        if pixels.dtype == np.uint16 and limits.dtype == np.uint8:
            fitted = fitted / 257
        if fitted.min() < limits.min or np.rint(fitted.max()) > limits.max:
            raise BuildError(
                f"The pixels of {path} do not fit in the input {describe_tensors([self._tensor])}."
                " Give the samples as a .npz file, with the values that the model gets."
            )
        return np.asarray(np.rint(fitted.astype(np.float64)))

    def _normalize(self, path: Path, pixels: Array) -> Array:
        how = self._how
        if not (divisor := how.divide_by or _WHITE.get(pixels.dtype.name)):
            raise BuildError(
                f"{path} has {pixels.dtype.name} pixels, for which no value means white. Set"
                " preprocessing.divide_by; 1 leaves them as they are."
            )
        if pixels.dtype == np.uint16 and divisor in _BYTE_DIVISORS and pixels.max() > 255:
            raise BuildError(
                f"{path} has 16-bit pixels, and `divide_by: {divisor:g}` is for 8-bit ones. Set it"
                f" to {divisor * 257:g} for the same range. If the model does take values this"
                f" large, set it to 1, and multiply `mean` and `std` by {divisor:g}."
            )
        return np.asarray((self._fit(pixels).astype(np.float64) / divisor - how.mean) / how.std)

    def _prepare_pictures(self) -> Iterator[Array]:
        takes_reals = self._tensor.scale is not None or np.dtype(self._tensor.dtype).kind == "f"
        depths_must_agree = self._how.divide_by if takes_reals else self._tensor.dtype != "uint8"
        first_of_type: dict[str, Path] = {}
        for path, page in self._pages:
            pixels = pictures.read_picture(path, page)
            if not np.isfinite(pixels).all():
                raise BuildError(f"{path} holds NaN or infinity. Correct or remove it.")
            first_of_type.setdefault(pixels.dtype.name, path)
            if depths_must_agree and len(first_of_type) > 1:
                each = " and ".join(f"{file} has {kind}" for kind, file in first_of_type.items())
                raise BuildError(
                    f"{each} pixels, so no one scale suits both. Save all at one depth, or remove"
                    " preprocessing.divide_by if it is set."
                )
            yield (
                self._normalize(path, pixels)
                if takes_reals
                else self._convert_to_integers(path, pixels)
            )

    def __iter__(self) -> Iterator[Array]:
        prepared = self._prepare_pictures()
        for _ in range(len(self)):
            batch = np.stack(list(islice(prepared, self._batch)))
            batch = batch.transpose(0, 3, 1, 2) if self._planar else batch
            yield np.ascontiguousarray(to_stored(batch, self._tensor))
