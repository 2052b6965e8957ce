"""Pictures and folders as users have them."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from npu_assets.base.errors import BuildError
from npu_assets.boards.samples import Samples
from npu_assets.config.boards import Preprocessing
from npu_assets.qnn.metadata import Tensor

DEEP = np.random.default_rng(0).integers(0, 65536, (4, 6, 4)).astype(np.uint16)
BYTES = (DEEP[..., :3] >> 8).astype(np.uint8)


def read(folder, shape=(4, 6, 3), dtype="float32", **preprocessing):
    inputs = [Tensor(name="x", dtype=dtype, shape=(1, *shape))]
    samples = Samples(folder, inputs, Preprocessing(layout="nhwc", **preprocessing))
    return np.concatenate([sample[0] for sample in samples])


def write_png(path, pixels):
    """Pillow writes no 16-bit colour."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, (0, 4, 2, 6)[channels - 1], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    content = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"):
        content += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    path.write_bytes(content)


def write_tiff(path, pixels, order="<", deflate=False, planar=1):
    height, width, channels = pixels.shape
    data = pixels.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if deflate else data
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: min(channels, 2)}
    tags |= {273: 8, 277: channels, 278: height, 279: len(data), 284: planar}
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    entries = (struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    table = struct.pack(f"{order}H", len(tags)) + b"".join(entries) + bytes(4)
    path.write_bytes(head + data + table)


@pytest.mark.parametrize("channels", [1, 3])
def test_16_bit_pictures_keep_every_bit_in_any_format(tmp_path, channels):
    pixels = DEEP[..., :channels]
    write_png(tmp_path / "plain.PNG", pixels)
    write_png(tmp_path / "alpha.png", DEEP[..., : channels + 1])
    write_tiff(tmp_path / "little.tif", pixels)
    write_tiff(tmp_path / "big.TIFF", pixels, ">")
    write_tiff(tmp_path / "deflated.tif", pixels, deflate=True)
    header = b"P5 6 4 65535\n" if channels == 1 else b"P6 6 4 65535\n"
    (tmp_path / "netpbm.pnm").write_bytes(header + pixels.astype(">u2").tobytes())
    shape = pixels.shape
    assert np.array_equal(read(tmp_path, shape, divide_by=1), [pixels] * 6)
    assert np.array_equal(read(tmp_path, shape, "uint16"), [pixels] * 6)
    assert np.array_equal(read(tmp_path, shape, "uint8"), [np.rint(pixels / 257)] * 6)
    assert np.allclose(read(tmp_path, shape), pixels / 65535)


@pytest.mark.parametrize("shape", [(2, 2, 3), (8, 8, 1)])
def test_a_picture_gives_the_same_input_at_either_depth(tmp_path, shape):
    Image.fromarray(BYTES).save(tmp_path / "8.png")
    write_png(tmp_path / "16.png", BYTES.astype(np.uint16) * 257)
    assert np.allclose(*read(tmp_path, shape, channels="bgr"), atol=1.5 / 255)
    with pytest.raises(BuildError, match=r"16\.png has uint16 and .*8\.png has uint8"):
        read(tmp_path, shape, divide_by=65535)


@pytest.mark.parametrize(("given", "meant"), [(255, 65535), (127.5, 32767.5)])
def test_a_divisor_for_bytes_is_refused_on_16_bit_pictures(tmp_path, given, meant):
    write_png(tmp_path / "16.png", DEEP[..., :3])
    with pytest.raises(BuildError, match=f"Set it to {meant} "):
        read(tmp_path, divide_by=given)


def test_float_pixels_need_a_divisor_and_planes_of_16_bits_are_refused(tmp_path):
    Image.fromarray(heat := DEEP[..., 0] / np.float32(7)).save(tmp_path / "a.tif")
    assert np.array_equal(read(tmp_path, (4, 6, 1), divide_by=1)[0, ..., 0], heat)
    with pytest.raises(BuildError, match=r"Set preprocessing\.divide_by"):
        read(tmp_path)
    with pytest.raises(BuildError, match="do not fit"):
        read(tmp_path, dtype="uint8")
    write_tiff(tmp_path / "a.tif", DEEP[..., :3], planar=2)
    with pytest.raises(BuildError, match="separate planes"):
        read(tmp_path)


def test_palettes_alpha_rotation_and_pages_all_give_the_picture(tmp_path):
    picture = Image.fromarray(BYTES)
    picture.quantize().save(tmp_path / "palette.png", transparency=bytes(range(24)))
    Image.fromarray((DEEP >> 8).astype(np.uint8)).save(tmp_path / "alpha.png")
    picture.save(tmp_path / "pages.tif", save_all=True, append_images=[picture])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for name in ("turned.png", "turned.tif"):
        picture.transpose(Image.Transpose.ROTATE_90).save(tmp_path / name, exif=exif)
    assert np.array_equal(read(tmp_path, dtype="uint8"), [BYTES] * 6)


def count_arrays(folder, *names):
    return len(Samples(folder, [Tensor(name=n, dtype="float64", shape=(1,)) for n in names], None))


@pytest.fixture
def linked(tmp_path):
    """A folder with one sample of its own, and a link to a folder with two."""
    for name in ("samples/own/0", "elsewhere/0", "elsewhere/deeper/1", "beside"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / f"{name}.npy", [1.0])
    (tmp_path / "samples/night").symlink_to("../elsewhere")
    return tmp_path / "samples"


def test_linked_folders_are_read_once_and_loops_end(linked):
    assert count_arrays(linked, "x") == 3
    for name, target in {
        "again": "night",
        "own/loop": "..",
        "up": "..",
        "night/home": linked,
    }.items():
        (linked / name).symlink_to(target)
    assert count_arrays(linked, "x") == 3
    assert count_arrays(linked, "night", "again") == 2


@pytest.mark.parametrize("target", ["/unmounted/disk", "lost"])
def test_a_link_that_leads_nowhere_is_refused(linked, target):
    (linked / "own/lost").symlink_to(target)
    with pytest.raises(BuildError, match=f"own/lost is a link to {target}"):
        count_arrays(linked, "x")


@pytest.mark.parametrize("name", ["IMG_1.HEIC", "more.npz", "1.raw"])
def test_samples_that_would_be_skipped_are_refused(linked, name):
    (linked / "own" / name).touch()
    with pytest.raises(BuildError, match=name):
        count_arrays(linked, "x")


@pytest.mark.parametrize("name", ["labels.txt", "preview.jpg", "own/0.raw"])
def test_other_files_are_named_to_the_user(linked, capsys, name):
    (linked / name).touch()
    samples = Samples(linked, [Tensor(name="x", dtype="float64", shape=(1,))], None)
    samples.say_what_is_left_out()
    assert f"1, such as {linked}/{name}" in capsys.readouterr().err


def test_what_a_trainer_left_is_left_out_and_an_unreadable_picture_is_refused(tmp_path):
    Image.fromarray(BYTES).save(tmp_path / "a.png")
    for name in ("a.npy", "a.CR2", "a.txt", "a.json", "labels.cache", "Thumbs.db"):
        (tmp_path / name).touch()
    assert np.array_equal(read(tmp_path, dtype="uint8"), [BYTES])
    for name in ("train.cache.npy", "a_0512x0512_sd.npz"):
        (tmp_path / name).touch()
    assert np.array_equal(read(tmp_path, dtype="uint8"), [BYTES])
    (tmp_path / "b.heic").touch()
    with pytest.raises(BuildError, match=r"b\.heic looks like a sample"):
        read(tmp_path)
