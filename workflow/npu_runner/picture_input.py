"""Pictures are read, sized and written into a prompt here, as `transformers` does it.

Each vision-language bundle has a copy of this file for its programs. It needs NumPy and Pillow.
`settings` is the content of the bundle's vision.json.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

Pixels = NDArray[np.uint8]
Settings = Mapping[str, Any]

MAX_PIXELS, MAX_ASPECT_RATIO = 128_000_000, 200

_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_WHITE = 255
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"


class PictureError(ValueError):
    """A picture cannot be used. The message follows the picture's name."""


def turn_upright(picture: Image.Image) -> Image.Image:
    """Decode a picture, and return a copy that is turned as its EXIF tag says.

    Pillow's `exif_transpose` also rewrites the EXIF data, and fails on any odd tag there.
    """
    picture.load()  # this turns a TIFF, and removes its tag
    turn = _TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    return picture.copy() if turn is None else picture.transpose(turn)


def _decode(file: str | PathLike[str] | BinaryIO) -> Image.Image:
    too_large = PictureError(
        f"is over the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down."
    )
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_FORMATS) as stored:
            if stored.width * stored.height <= MAX_PIXELS:
                return turn_upright(stored)
    except Image.DecompressionBombError:
        raise too_large from None
    except (FileNotFoundError, PermissionError) as error:
        raise PictureError(f"cannot be read: {error.strerror}. Check the path.") from error
    except Exception as error:  # Pillow's decoders share no narrower base
        raise PictureError("is empty, damaged or no picture. Save it as JPEG or PNG.") from error
    raise too_large


def _reduce_to_bytes(grey: Image.Image) -> Image.Image:
    """Scale grey of more than 8 bits, where Pillow would make all of it white or black."""
    values = np.nan_to_num(np.asarray(grey, np.float32))
    if values.max() > _WHITE:
        values /= 257
    elif grey.mode == "F" and values.max() <= 1:
        values *= _WHITE
    return Image.fromarray(np.rint(values).clip(0, _WHITE).astype(np.uint8))


def open_picture(file: str | PathLike[str] | BinaryIO) -> Image.Image:
    """Read a picture as upright 8-bit RGB. What is transparent becomes white."""
    picture = _decode(file)
    if max(picture.size) > MAX_ASPECT_RATIO * min(picture.size):
        raise PictureError(f"is over {MAX_ASPECT_RATIO} times as long as it is wide. Crop it.")
    if picture.mode.startswith(("I", "F")):
        picture = _reduce_to_bytes(picture)
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def _scale_longest_edge(picture: Image.Image, edge: int, resample: int) -> Image.Image:
    ratio = picture.width / picture.height
    short = int(edge / ratio) if ratio >= 1 else int(edge * ratio)
    short = max(short + short % 2, 1)
    return picture.resize((edge, short) if ratio >= 1 else (short, edge), resample)


def _cut_tiles(picture: Image.Image, settings: Settings) -> tuple[list[Image.Image], str]:
    """Idefics3 sees a grid of square tiles, and last the whole picture squeezed into one."""
    size, resample = settings["tile_size"], settings["resample"]
    picture = _scale_longest_edge(picture, settings["longest_edge"], resample)
    tiles, text, tokens = [], "", settings["image_token"] * settings["tokens_a_tile"]
    if settings["splits"]:
        columns, rows = (math.ceil(side / size) for side in picture.size)
        picture = picture.resize((columns * size, rows * size), resample)
        for row in range(rows):
            for column in range(columns):
                left, top = column * size, row * size
                tiles.append(picture.crop((left, top, left + size, top + size)))
                text += f"{_AROUND}<row_{row + 1}_col_{column + 1}>{tokens}"
            text += "\n"
        text += "\n"
    tiles.append(picture.resize((size, size), resample))
    return tiles, f"{text}{_AROUND}{_WHOLE}{tokens}{_AROUND}"


def _fit_cells(picture: Image.Image, settings: Settings) -> tuple[list[Image.Image], str]:
    """Qwen sees one picture of whole cells, with its own shape as far as the tower has room."""
    cell, area = settings["cell_size"], picture.width * picture.height
    least, most = settings["min_pixels"], settings["max_pixels"]
    cells = [round(side / cell) for side in picture.size]
    if math.prod(cells) * cell**2 > most:
        cells = [max(1, math.floor(side / math.sqrt(area / most) / cell)) for side in picture.size]
    elif math.prod(cells) * cell**2 < least:
        cells = [math.ceil(side * math.sqrt(least / area) / cell) for side in picture.size]
    longer = cells.index(max(cells))  # a thin strip is squeezed, since the tower's size is fixed
    cells[longer] = min(cells[longer], most // cell**2 // cells[1 - longer])
    resized = picture.resize((cells[0] * cell, cells[1] * cell), settings["resample"])
    return [resized], settings["image_token"] * math.prod(cells)


def prepare_picture(picture: Image.Image, settings: Settings) -> tuple[list[Pixels], str]:
    """Return the tower's inputs, and the text that takes the place of the picture's one token."""
    tiles, text = (_cut_tiles if "tile_size" in settings else _fit_cells)(picture, settings)
    return [np.asarray(tile) for tile in tiles], text


def make_rope_positions(
    places: Sequence[int], tiles: Sequence[Pixels], settings: Settings
) -> NDArray[np.int32]:
    """Return M-RoPE's time, row and column for each slot of the context.

    `places` are the indices of the tokens of all the `tiles`.
    """
    positions = np.arange(settings["context_length"], dtype=np.int32)[:, None].repeat(3, axis=1)
    done = 0
    for tile in tiles:
        rows, columns = (side // settings["cell_size"] for side in tile.shape[:2])
        start, count = places[done], rows * columns
        grid = np.indices((1, rows, columns)).reshape(3, -1).T
        positions[start : start + count] = positions[start] + grid
        positions[start + count :] -= count - max(rows, columns)
        done += count
    return positions
