"""Turning a folder of images into samples."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from npu_assets.base.errors import BuildError
from npu_assets.boards.interface import Array, described, to_stored
from npu_assets.config.boards import Preprocessing
from npu_assets.qnn.metadata import Tensor

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")


def layouts_of(shape: Sequence[int]) -> list[str]:
    """The image layouts that a tensor of this shape could have."""
    if len(shape) != 4:
        return []
    return [name for name, axis in (("nchw", 1), ("nhwc", 3)) if shape[axis] in (1, 3)]


class Images:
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
        layouts = [n for n in layouts_of(inputs[0].shape) if preprocessing.layout in (None, n)]
        if len(inputs) != 1 or not layouts:
            raise BuildError(
                f"{folder} holds images, which need one {preprocessing.layout or 'NCHW or NHWC'}"
                f" input with 1 or 3 channels; the model takes {described(inputs)}. Give the"
                " samples as a .npz file."
            )
        if len(layouts) > 1:
            raise BuildError(f"{described(inputs)} fits both layouts. Set preprocessing.layout.")
        self._paths, self._tensor, self._how = paths, inputs[0], preprocessing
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
        return len(self._paths) // self._batch

    def _pixels(self, path: Path) -> Array:
        try:
            with Image.open(path) as opened:
                image = ImageOps.exif_transpose(opened)
                if image.mode.startswith("I;16"):  # Pillow would clip these, not scale them
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                image = image.convert("RGB" if self._channels == 3 else "L")
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise BuildError(f"{path} is not a readable image. Replace or remove it.") from error
        size = (self._width, self._height)
        if self._how.resize == "crop":
            border = (1 - self._how.crop_fraction) / 2
            image = ImageOps.fit(image, size, Image.Resampling.BILINEAR, bleed=border)
        else:
            image = image.resize(size, Image.Resampling.BILINEAR)
        pixels = np.asarray(image).reshape(self._height, self._width, self._channels)
        return pixels[..., ::-1] if self._how.channels == "bgr" else pixels

    def __iter__(self) -> Iterator[Array]:
        how, tensor = self._how, self._tensor
        for start in range(0, len(self) * self._batch, self._batch):
            batch = np.stack([self._pixels(p) for p in self._paths[start : start + self._batch]])
            if tensor.scale is not None or np.dtype(tensor.dtype).kind == "f":
                batch = (batch / how.divide_by - how.mean) / how.std
            batch = batch.transpose(0, 3, 1, 2) if self._planar else batch
            yield np.ascontiguousarray(to_stored(batch, tensor))
