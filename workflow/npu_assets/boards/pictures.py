"""This module decodes image files upright and at their own bit depth."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, TiffImagePlugin

from npu_assets.base.errors import BuildError
from npu_assets.boards.interface import Array
from npu_runner.picture_input import turn_upright

_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TGA", "TIFF", "WEBP")
_PAGED_SUFFIXES = (".gif", ".tif", ".tiff", ".webp")
_OTHER_BYTE_ORDER = {"16B": "16L", "16L": "16B", "16N": "16B"}
_GREY_AND_ALPHA = "LA;16B"
_SEPARATE_PLANES = 2


@contextmanager
def _open(path: Path, page: int = 0) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if page:
                image.seek(page)
            _keep_netpbm_values(image)
            yield image
    except BuildError:
        raise
    except Exception as error:  # Pillow's decoders share no narrower base
        raise BuildError(f"{path} is not a readable image. Replace or remove it.") from error


def _keep_netpbm_values(image: ImageFile.ImageFile) -> None:
    """Keep Pillow from rescaling a PGM or PPM file whose values take two bytes."""
    for number, tile in enumerate(image.tile):
        if tile.codec_name == "ppm" and isinstance(tile.args, tuple) and tile.args[-1] > 255:
            image.tile[number] = tile._replace(codec_name="raw", args=f"{image.mode};16B")


def _get_raw_mode(image: ImageFile.ImageFile) -> str:
    """Return Pillow's name for the layout of a pixel in the file, such as RGB;16B."""
    arguments = image.tile[0].args if image.tile else None
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _decode_as(path: Path, page: int, raw_mode: str) -> Array:
    with _open(path, page) as image:
        for number, tile in enumerate(image.tile):
            others = tile.args[1:] if isinstance(tile.args, tuple) else ()
            image.tile[number] = tile._replace(args=(raw_mode, *others) if others else raw_mode)
        return np.asarray(turn_upright(image), np.uint16)


def _decode_16_bit_colour(path: Path, page: int, raw_mode: str) -> Array:
    """Decode in both byte orders, since Pillow keeps only the high byte of each value."""
    if raw_mode == _GREY_AND_ALPHA:
        pixel_bytes = _decode_as(path, page, "RGBA")
        high, low = pixel_bytes[..., :1], pixel_bytes[..., 1:2]
    else:
        channels, _, order = raw_mode.partition(";")
        high = _decode_as(path, page, raw_mode)
        low = _decode_as(path, page, f"{channels};{_OTHER_BYTE_ORDER[order]}")
    return np.asarray(high << 8 | low)[..., :3]


def _refuse_unusual_tiff(image: ImageFile.ImageFile, path: Path) -> None:
    if not isinstance(image, TiffImagePlugin.TiffImageFile) or len(image.getbands()) == 1:
        return
    is_deep = max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (8,))) > 8
    is_planar = image.tag_v2.get(TiffImagePlugin.PLANAR_CONFIGURATION) == _SEPARATE_PLANES
    if is_deep and (is_planar or image.mode == "CMYK"):
        raise BuildError(
            f"{path} is a 16-bit TIFF in CMYK or with separate planes, which cannot be read in"
            " full. Save it as PNG, or give the samples as a .npz file."
        )


def count_pages(path: Path) -> int:
    """Return how many pictures a file holds: a TIFF's pages, or an animation's frames."""
    if path.suffix.lower() not in _PAGED_SUFFIXES:
        return 1
    with _open(path) as image:
        return int(getattr(image, "n_frames", 1))


def read_picture(path: Path, page: int = 0) -> Array:
    """Return the pixels as rows, columns and 1 or 3 channels. An alpha channel is dropped.

    The type is uint8 or uint16, or that of the file for signed, 32-bit and float pixels.
    """
    with _open(path, page) as image:
        _refuse_unusual_tiff(image, path)
        raw_mode = _get_raw_mode(image)
        if image.mode.startswith(("I", "F")):
            is_uint16 = image.mode.startswith("I;16") or raw_mode == "I;16B"
            grey = np.asarray(turn_upright(image), np.uint16 if is_uint16 else None)
            return grey[..., None]
        if raw_mode.partition(";")[2] in _OTHER_BYTE_ORDER:
            return _decode_16_bit_colour(path, page, raw_mode)
        upright = turn_upright(image)
        if upright.mode == "P":
            upright = upright.convert("RGBA")  # a palette may have transparency
        return np.asarray(upright.convert("RGB"))
