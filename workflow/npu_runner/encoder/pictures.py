"""Pictures become the pixel values that an encoder's graph takes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TGA", "TIFF", "WEBP")
_MAX_ASPECT_RATIO = 200  # a strip one pixel wide would otherwise grow to gigabytes
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)


def open_picture(path: Path) -> Image.Image:
    """Read a picture as upright 8-bit RGB."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            upright = ImageOps.exif_transpose(image)
    except FileNotFoundError:
        raise ValueError(f"There is no picture {path}. Check the path.") from None
    except _DAMAGE as error:
        raise ValueError(f"{path} is not a readable picture. Save it as JPEG or PNG.") from error
    if upright.mode.startswith("I;16"):  # Pillow would clip it to 255
        upright = Image.fromarray(np.rint(np.asarray(upright) / 257).astype(np.uint8))
    elif upright.mode in ("I", "F"):
        raise ValueError(f"{path} has 32-bit pixels, of no known range. Save it as JPEG or PNG.")
    return upright.convert("RGB")


def _resize(picture: Image.Image, settings: Mapping[str, Any]) -> Image.Image:
    if shortest := settings.get("shortest_edge"):
        longest = int(shortest * max(picture.size) / min(picture.size))
        if longest > _MAX_ASPECT_RATIO * shortest:
            raise ValueError(
                f"A picture of {picture.width} by {picture.height} pixels is too narrow to resize."
                f" Crop it to at most {_MAX_ASPECT_RATIO} times its shorter side."
            )
        size = (shortest, longest) if picture.width <= picture.height else (longest, shortest)
    else:
        size = settings["resized_width"], settings["resized_height"]
    return picture.resize(size, settings["resample"])


def preprocess(picture: Image.Image, settings: Mapping[str, Any]) -> NDArray[np.float32]:
    """Resize, crop and normalise an RGB picture. `settings` is `picture` of task.json."""
    resized, width, height = _resize(picture, settings), settings["width"], settings["height"]
    left, top = (resized.width - width) // 2, (resized.height - height) // 2
    pixels = np.asarray(resized.crop((left, top, left + width, top + height)))
    if settings["channels"] == "bgr":
        pixels = pixels[..., ::-1]
    values = pixels * np.array(settings["scale"]) + np.array(settings["offset"])
    return np.ascontiguousarray(values.transpose(2, 0, 1)[None], np.float32)
