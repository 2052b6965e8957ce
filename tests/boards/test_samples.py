import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from npu_assets.base.errors import BuildError
from npu_assets.boards.ranges import widen_range
from npu_assets.boards.sample_split import CalibrationSettings, choose_held_out
from npu_assets.boards.samples import Samples
from npu_assets.config.boards import Preprocessing
from npu_assets.qnn.metadata import Tensor
from support.board_rig import normal


def tensor(*shape, name="x", dtype="float32", **encoding):
    return Tensor(name=name, dtype=dtype, shape=shape, **encoding)


def read(path, *inputs, **preprocessing):
    columns = zip(*Samples(path, inputs, Preprocessing(**preprocessing)), strict=True)
    return [np.concatenate(column) for column in columns]


def test_every_way_of_storing_arrays_gives_the_same_samples(tmp_path):
    data = normal(6, 2, 3)
    np.savez(tmp_path / "named.npz", x=data, labels=np.arange(6))
    np.savez_compressed(tmp_path / "unnamed.npz", data.astype(">f8"))
    np.savez(tmp_path / "batched.npz", x=data[:, None])
    np.save(tmp_path / "columns.npy", np.asfortranarray(data))
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/._0.npy").write_text("left by a file manager")
    for number, values in enumerate((data[0], data[1:2], data[2:])):
        np.save(tmp_path / f"folder/{number}.npy", values)
    for path in tmp_path.iterdir():
        (got,) = read(path, tensor(1, 2, 3))
        assert got.dtype == np.float32
        assert np.array_equal(got, data), path
    assert len(Samples(tmp_path / "named.npz", [tensor(4, 2, 3)], None)) == 1


def test_several_inputs_each_have_a_subfolder_or_a_file(tmp_path):
    inputs = tensor(1, 2, name="a"), tensor(1, name="b", dtype="int32")
    (tmp_path / "a").mkdir()
    np.save(tmp_path / "a/0.npy", normal(3, 2))
    with pytest.raises(BuildError, match="no samples for the input 'b'"):
        read(tmp_path, *inputs)
    np.save(tmp_path / "b.npy", np.arange(2))
    with pytest.raises(BuildError, match="3 for 'a', 2 for 'b'"):
        read(tmp_path, *inputs)
    np.save(tmp_path / "b.npy", np.arange(3) << 40)
    with pytest.raises(BuildError, match="does not fit in int32"):
        read(tmp_path, *inputs)
    np.save(tmp_path / "b.npy", np.arange(3))
    assert read(tmp_path, *inputs)[1].tolist() == [0, 1, 2]


def test_images_are_prepared_as_stated(tmp_path):
    pixels = np.zeros((4, 12, 3), np.uint8)
    pixels[:, 3:9] = 255, 51, 0
    Image.fromarray(pixels).save(tmp_path / "wide.PNG")
    (planar,) = read(tmp_path, tensor(1, 3, 4, 4), mean=[0.5, 0.2, 0], std=0.5)
    assert np.allclose(planar, np.reshape([1, 0, 0], (3, 1, 1)), atol=1e-6)
    (raw,) = read(tmp_path, tensor(1, 4, 4, 3, dtype="uint8"), channels="bgr")
    assert (raw == [0, 51, 255]).all()
    (stored,) = read(tmp_path, tensor(1, 4, 4, 3, dtype="int8", scale=0.01, zero_point=-100))
    assert (stored == [0, -80, -100]).all()
    (stretched,) = read(tmp_path, tensor(1, 4, 12, 1), resize="stretch", divide_by=1)
    assert stretched[0, 0, [0, 5], 0].tolist() == [0, 106]


def test_images_that_cannot_be_used_are_explained(tmp_path):
    (tmp_path / "a.jpg").write_text("not a picture")
    with pytest.raises(BuildError, match="must say how they become inputs"):
        Samples(tmp_path, [tensor(1, 3, 4, 4)], None)
    for shape, settings, fault in (
        ((1, 3, 4, 4), {}, r"a\.jpg is not a readable image"),
        ((1, 3, 3, 3), {}, "fits both layouts"),
        ((1, 10), {}, "need one NCHW or NHWC input"),
        ((1, 3, 4, 4), {"mean": [1, 2]}, "mean has 2 numbers"),
    ):
        with pytest.raises(BuildError, match=fault):
            read(tmp_path, tensor(*shape), **settings)


@given(st.integers(0, 10_000), st.integers(0, 255), st.booleans())
def test_a_damaged_archive_is_read_or_refused(tmp_path_factory, place, value, cut):
    path = tmp_path_factory.getbasetemp() / "damaged.npz"
    np.savez_compressed(path, x=normal(4, 8))
    data = bytearray(path.read_bytes())
    data[place % len(data)] = value
    path.write_bytes(data[: place % len(data)] if cut else data)
    try:
        assert read(path, tensor(1, 8))[0].shape[1:] == (8,)
    except BuildError as error:
        assert "damaged.npz" in str(error)


def test_an_archive_is_read_one_sample_at_a_time(tmp_path):
    np.savez_compressed(
        tmp_path / "many.npz", x=np.arange(400, dtype="f").repeat(25_000).reshape(400, -1)
    )
    samples = CalibrationSettings(tmp_path / "many.npz").read_samples([tensor(1, 25_000)], "w8a8")
    tracemalloc.start()
    count = sum(1 for _ in samples)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 300
    assert peak < 2e6  # of 40 MB


@given(st.integers(4, 5000))
def test_a_quarter_of_the_samples_is_held_out(count):
    assert len(set(choose_held_out(count)) & set(range(count))) == min(1000, count // 4)


@given(st.floats(-1e30, 0), st.floats(1e-20, 1e30))
def test_a_16_bit_range_has_headroom_and_wastes_at_most_two_bits(low, high):
    wide, slack = widen_range(low, high, "w8a16"), (high - low) / 1000
    assert wide[0] <= 1.4 * low + slack
    assert wide[1] >= 1.4 * high - slack
    assert wide[1] - wide[0] <= 4 * (high - low)
