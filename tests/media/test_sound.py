"""Sound files as people save them."""

import io

import numpy as np
import pytest

from npu_assets.base.errors import BuildError
from npu_assets.media import sound
from npu_assets.media.log_mel import compute_log_mel
from npu_assets.media.sound import decode_sound, encode_mp3, read_sound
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


def test_a_playlist_leads_to_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sound(tmp_path / "private.wav", make_chirp(1))
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile private.wav\n")
    with pytest.raises(BuildError, match="no sound file"):
        read_sound(tmp_path / "list.wav")


def test_no_samples_too_many_and_nan_are_refused(tmp_path, monkeypatch):
    whole = write_sound(tmp_path / "whole.wav", make_chirp(2))
    header = whole.read_bytes().partition(b"data")[0] + b"data\0\0\0\0"
    with pytest.raises(BuildError, match="holds no sound"):
        decode_sound(io.BytesIO(header), "memo")
    with pytest.raises(BuildError, match="NaN"):
        read_sound(write_sound(tmp_path / "nan.wav", make_chirp(1) * np.nan, "pcm_f32le"))
    with pytest.raises(BuildError, match=r"Cannot read .*absent"):
        read_sound(tmp_path / "absent.wav")
    monkeypatch.setattr(sound, "MAX_SECONDS", 1)
    with pytest.raises(BuildError, match="over the limit"):
        read_sound(whole)
