"""Sound files as people save them."""

import io

import numpy as np
import pytest

from npu_assets.base.errors import BuildError
from npu_assets.media import sound
from npu_assets.media.sound import decode_sound, encode_mp3, read_sound
from npu_runner.log_mel import compute_log_mel
from support.speech import make_chirp, write_sound


def find_loudest_bands(samples):
    return compute_log_mel(samples, 80)[:, [30, 95, 160]].argmax(axis=0)


@pytest.mark.parametrize(
    ("name", "codec", "rate", "stereo"),
    [
        ("studio.wav", "pcm_s24le", 96000, True),
        ("phone.wav", "pcm_mulaw", 8000, False),
        ("float.WAV", "pcm_f32le", 44100, False),
        ("album.flac", "flac", 44100, True),
        ("podcast.mp3", "mp3", 22050, True),
        ("memo.m4a", "aac", 48000, False),
        ("browser.webm", "libopus", 48000, True),
        ("mac.aiff", "pcm_s16be", 32000, False),
    ],
)
def test_every_usual_file_gives_the_same_sound(tmp_path, name, codec, rate, stereo):
    wanted, saved = make_chirp(2), make_chirp(2, rate)
    if stereo:  # all of it on the right
        saved = np.stack([0 * saved, 2 * saved], axis=1)
    got = read_sound(write_sound(tmp_path / name, saved, codec, rate))
    assert len(got) == pytest.approx(len(wanted), abs=800)
    assert got.std() == pytest.approx(wanted.std(), rel=0.06)
    assert np.abs(find_loudest_bands(got) - find_loudest_bands(wanted)).max() <= 1


def test_the_content_counts_and_not_the_name(tmp_path):
    (path := tmp_path / "really an mp3 é.wav").write_bytes(encode_mp3(make_chirp(1)))
    assert read_sound(path).std() == pytest.approx(make_chirp(1).std(), rel=0.1)


@pytest.mark.parametrize("content", [b"", b"RIFF\x24\0\0\0WAVEfmt ", b"plain words\n" * 50])
def test_a_damaged_file_is_refused(content):
    with pytest.raises(BuildError, match="memo is empty, damaged or no sound file"):
        decode_sound(io.BytesIO(content), "memo")


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.wav", "pcm_s16le"), ("a.aiff", "pcm_s16be"), ("a.mp3", "mp3"), ("a.webm", "libopus")],
)
def test_half_a_download_is_refused(tmp_path, name, codec):
    whole = write_sound(tmp_path / name, make_chirp(4), codec).read_bytes()
    with pytest.raises(BuildError, match=r"memo is .*cut short"):
        decode_sound(io.BytesIO(whole[: len(whole) // 2]), "memo")


@pytest.mark.parametrize(("name", "codec"), [("a.flac", "flac"), ("a.ogg", "libopus")])
def test_a_file_with_a_hole_is_refused(tmp_path, name, codec):
    content = bytearray(write_sound(tmp_path / name, make_chirp(6), codec).read_bytes())
    third = len(content) // 3
    content[third : 2 * third] = bytes(third)
    with pytest.raises(BuildError, match="damaged"):
        decode_sound(io.BytesIO(content), "memo")


def test_padded_and_joined_mp3_files_and_a_streamed_wav_file_are_read(tmp_path):
    mp3, wav = encode_mp3(make_chirp(2)), write_sound(tmp_path / "a.wav", make_chirp(2))
    streamed = b"RIFF\x24\xf0\xff\x7f" + wav.read_bytes()[8:]
    for content, seconds in ((mp3 + bytes(500), 2), (mp3 + mp3, 4), (streamed, 2)):
        got = decode_sound(io.BytesIO(content), "memo")
        assert len(got) / 16000 == pytest.approx(seconds, abs=0.2)


@pytest.mark.parametrize("name", ["radio.ogg", "call.webm"])
def test_a_captured_stream_whose_clock_starts_late_is_read(tmp_path, name):
    got = read_sound(write_sound(tmp_path / name, make_chirp(2), "libopus", start=3 * 3600))
    assert len(got) == pytest.approx(32000, abs=800)


def test_a_playlist_leads_to_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sound(tmp_path / "private.wav", make_chirp(1))
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile private.wav\n")
    with pytest.raises(BuildError, match="no sound file"):
        read_sound(tmp_path / "list.wav")


def test_no_samples_too_many_and_nan_are_refused(tmp_path, monkeypatch):
    whole = write_sound(tmp_path / "whole.wav", make_chirp(2))
    header = b"RIFF\x24\0\0\0" + whole.read_bytes()[8:].partition(b"data")[0] + b"data\0\0\0\0"
    with pytest.raises(BuildError, match="holds no sound"):
        decode_sound(io.BytesIO(header), "memo")
    with pytest.raises(BuildError, match="NaN"):
        read_sound(write_sound(tmp_path / "nan.wav", make_chirp(1) * np.nan, "pcm_f32le"))
    with pytest.raises(BuildError, match=r"Cannot read .*absent"):
        read_sound(tmp_path / "absent.wav")
    monkeypatch.setattr(sound, "MAX_SECONDS", 1)
    with pytest.raises(BuildError, match="over the limit"):
        read_sound(write_sound(tmp_path / "no stated length.aac", make_chirp(2), "aac"))
    monkeypatch.delattr(sound, "_decode_frames")  # the stated length is enough
    with pytest.raises(BuildError, match="over the limit"):
        read_sound(whole)
