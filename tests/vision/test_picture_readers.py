"""The readers for chats, encoders and board models turn pictures alike, and word any damage."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from npu_assets.base.errors import BuildError
from npu_assets.boards import pictures as boards
from npu_assets.vision import prompts
from npu_runner.encoder import pictures as encoders
from support.vision import draw_picture

pytestmark = pytest.mark.parametrize(
    "read",
    [prompts.read_picture, encoders.open_picture, boards.read_picture],
    ids=["chats", "encoders", "boards"],
)


@pytest.mark.parametrize("kind", ["jpeg", "png", "tiff", "webp"])
def test_every_orientation_is_turned_as_transformers_turns_it(read, tmp_path, kind):
    path, exif = tmp_path / f"photo.{kind}", Image.Exif()
    for orientation in range(10):
        exif[ExifTags.Base.Orientation] = orientation
        draw_picture(0).save(path, exif=exif)
        with Image.open(path) as stored:
            assert np.array_equal(read(path), ImageOps.exif_transpose(stored))


def test_a_camera_s_tag_of_the_wrong_type_does_no_harm(read, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Make] = 6, "72"
    resolution_as_text = exif.tobytes().replace(b"\x01\x0f\0\x02", b"\x01\x1a\0\x02")
    assert resolution_as_text != exif.tobytes()
    draw_picture(0, 60, 40).save(tmp_path / "photo.jpg", exif=resolution_as_text)
    assert np.shape(read(tmp_path / "photo.jpg")) == (60, 40, 3)


def test_a_damaged_avif_is_named(read, tmp_path):
    draw_picture(0).save(path := tmp_path / "photo.avif")
    head, marker, pixels = path.read_bytes().partition(b"mdat")
    path.write_bytes(head + marker + bytes(len(pixels)))
    with pytest.raises(
        (BuildError, ValueError), match=r"photo\.avif is .*(damaged|not a readable)"
    ):
        read(path)
