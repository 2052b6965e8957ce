"""Pictures become the pixel values that an encoder's graph takes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TGA", "TIFF", "WEBP")
_MAX_ASPECT_RATIO = 200  # a strip one pixel wide would otherwise grow to gigabytes
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def _turn_upright(picture: Image.Image) -> Image.Image:
    """This repeats `picture_input.turn_upright`, which an encoder's bundle does not hold."""
    picture.load()  # this turns a TIFF, and removes its tag
    turn = _TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    return picture.copy() if turn is None else picture.transpose(turn)


def open_picture(path: Path) -> Image.Image:
    """Read a picture as upright 8-bit RGB."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            upright = _turn_upright(image)
    except FileNotFoundError:
        raise ValueError(f"There is no picture {path}. Check the path.") from None
    except Exception as error:  # Pillow's decoders share no narrower base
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
