"""The float Whisper is held to `transformers`, and reads fine-tunes as they are saved."""

import json
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from golden.write_speech_golden import CASES, GOLDEN, SECONDS, write_case
from npu_assets.base.errors import BuildError
from npu_assets.models.adapted import adapt
from npu_assets.speech.generation import read_generation
from npu_assets.speech.input_checks import check_checkpoint
from npu_assets.speech.recordings import list_recordings
from npu_assets.speech.reference import FloatWhisper
from npu_assets.speech.tokenizer import read_tokenizer
from npu_assets.speech.whisper import WhisperWeights
from npu_assets.speech.word_errors import measure_word_error_rate
from npu_runner.transcription import (
    WINDOW,
    Prompting,
    cut_windows,
    decode_recording,
    decode_window,
    list_text_tokens,
)
from support.adapters import write_lora
from support.speech import GENERATION, MARKERS, make_chirp, write_whisper


def decode(checkpoint):
    model = FloatWhisper(checkpoint)
    return decode_window(model.start(make_chirp(SECONDS)), model.prompting, keep_logits=True)


@pytest.mark.parametrize("case", CASES)
def test_the_prompt_tokens_and_logits_are_those_of_transformers(case, tmp_path):
    golden, decoded = np.load(GOLDEN), decode(write_case(tmp_path, case))
    tokens, wanted = golden[f"{case}-tokens"].tolist(), golden[f"{case}-logits"]
    assert (decoded.prompt + decoded.tokens)[: len(tokens)] == tokens
    got = np.stack(decoded.logits)[[0, 1, len(tokens) - len(decoded.prompt) - 1]]
    is_suppressed = np.isinf(wanted)
    assert np.array_equal(got < -1000, is_suppressed)
    np.testing.assert_allclose(got[~is_suppressed], wanted[~is_suppressed], atol=2e-3)


def test_an_adapter_on_both_halves_gives_the_merged_model(tmp_path):
    base, merged = write_whisper(tmp_path / "base"), write_whisper(tmp_path / "merged")
    modules = [
        "model.encoder.layers.0.self_attn.q_proj",
        "model.decoder.layers.1.encoder_attn.v_proj",
    ]
    weights = write_lora(tmp_path / "lora", load_file(base / "model.safetensors"), modules)
    save_file(weights, merged / "model.safetensors")
    adapt(checkpoint=base, adapter=tmp_path / "lora", output=tmp_path / "adapted")
    got, wanted, before = (
        decode(tmp_path / name).logits[0] for name in ("adapted", "merged", "base")
    )
    np.testing.assert_allclose(got, wanted, atol=1e-3)
    assert np.abs(got - before).max() > 0.1


def test_an_adapter_that_trains_the_embedding_leaves_the_head_as_peft_does(tmp_path):
    base, name = write_whisper(tmp_path / "base"), "model.decoder.embed_tokens.weight"
    embedding = load_file(base / "model.safetensors")[name]
    write_lora(tmp_path / "lora", {}, [])
    save_file({f"base_model.model.{name}": -embedding}, tmp_path / "lora/adapter_model.safetensors")
    adapt(checkpoint=base, adapter=tmp_path / "lora", output=tmp_path / "adapted")
    weights = WhisperWeights(tmp_path / "adapted")
    assert np.array_equal(weights.read_embedding(), -embedding)
    assert np.array_equal(weights.read_head().weight, embedding)


def test_a_tokenizer_saved_as_a_vocabulary_and_merges_is_read(tmp_path):
    whole = json.loads((write_whisper(tmp_path) / "tokenizer.json").read_text())
    prompting, ids = read_generation(tmp_path).prompting, [300, 110, 265]
    wanted = read_tokenizer(tmp_path, prompting).decode(ids)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(BuildError, match=r"no tokenizer\.json"):
        check_checkpoint(tmp_path)
    (tmp_path / "vocab.json").write_text(json.dumps(whole["model"]["vocab"]))
    (tmp_path / "merges.txt").write_text("\n".join(map(" ".join, whole["model"]["merges"])))
    added = {marker: 384 + number for number, marker in enumerate(MARKERS)}
    (tmp_path / "added_tokens.json").write_text(json.dumps(added, sort_keys=True))
    assert read_tokenizer(tmp_path, prompting).decode(ids) == wanted


@pytest.mark.parametrize(
    ("generation", "config", "words"),
    [
        ({"language": "klingon"}, {}, "no language or task 'klingon'"),
        ({"decoder_start_token_id": 386}, {}, "belongs to another model"),
        ({"no_timestamps_token_id": 50363}, {}, "is not for the model"),
        ({}, {"max_source_positions": 500}, "max_source_positions must be 1500"),
        ({}, {"architectures": ["WhisperForAudioClassification"]}, "source: onnx"),
        ({}, {"quantization_config": {"quant_method": "bitsandbytes"}}, "float checkpoint"),
    ],
)
def test_what_cannot_be_built_is_refused_from_the_small_files(tmp_path, generation, config, words):
    with pytest.raises(BuildError, match=words):
        check_checkpoint(write_whisper(tmp_path, GENERATION | generation, **config))


def test_a_long_recording_is_cut_at_its_pauses_and_loses_nothing():
    talk, pause = np.full(16000 * 11, 0.1, np.float32), np.full(8000, 0.001, np.float32)
    samples = np.concatenate([talk, pause] * 6)
    windows = cut_windows(samples)
    assert len(windows) == 3 and max(map(len, windows)) <= WINDOW
    assert np.array_equal(np.concatenate(windows), samples)
    assert all(window[-1] == pause[0] for window in windows)
    assert len(cut_windows(np.concatenate([talk, np.zeros(2 * WINDOW, np.float32)]))) == 1
    assert min(map(len, cut_windows(np.full(WINDOW + 1, 0.1, np.float32)))) > 16000


class Counter:
    """This Whisper says each run of equal samples as one token, and "you" for silence."""

    YOU, EOS = 98, 99
    prompting = Prompting([100, None], {"en": 101}, EOS, max_tokens=12)

    def start(self, samples):
        heard = [int(level) for level, _ in groupby(samples[::800]) if level] or [self.YOU]
        said = [101, *heard, self.EOS]
        return SimpleNamespace(append=lambda _: said.pop(0), logits=lambda: np.eye(102)[said[0]])


def test_speech_that_is_too_dense_for_one_window_loses_no_word():
    words = list(range(1, 29))
    samples = np.concatenate([np.repeat(np.float32([word, 0]), 8000) for word in words])
    windows = list(decode_recording(Counter(), samples, keep_logits=True))
    assert list_text_tokens(windows, Counter.prompting) == words
    assert windows[0].tokens == words[:10] and len(windows[0].logits) == 11


@pytest.mark.parametrize("seconds", [1, 70])
def test_silence_has_no_words_and_no_language(seconds):
    [window] = decode_recording(Counter(), np.zeros(16000 * seconds, np.float32))
    assert window.language is None and not list_text_tokens([window], Counter.prompting)


def test_case_and_punctuation_are_no_word_errors():
    assert measure_word_error_rate(["It's late, isn't it?\n"], ["its late isn\u2019t it"]) == 0
    assert measure_word_error_rate(["one two three", "four"], ["one too three", ""]) == 0.5
    assert measure_word_error_rate(["今天很好"], ["今天真好。"]) == 0.25


def test_transcripts_come_from_text_files_or_a_table(tmp_path):
    (tmp_path / "day").mkdir()
    for name in ("a.WAV", "day/b.mp3", "c.m4a", "._a.WAV", "notes.pdf"):
        (tmp_path / name).touch()
    (tmp_path / "a.txt").write_text("Één", "utf-16")
    (tmp_path / "metadata.csv").write_text(
        "File_Name;Sentence\r\nday\\b.mp3;two, too\r\n", "utf-8-sig"
    )
    found = {each.name: each.transcript for each in list_recordings(tmp_path)}
    assert found == {"a.WAV": "Één", "c.m4a": None, "day/b.mp3": "two, too"}
    assert list_recordings(tmp_path / "a.WAV")[0].transcript == "Één"
    (tmp_path / "day/metadata.csv").write_text("file_name,text\n../c.m4a,x\n")
    with pytest.raises(BuildError, match=r"c\.m4a is not among the files"):
        list_recordings(tmp_path / "day")
    (tmp_path / "day/metadata.csv").write_text("file_name,text\nb.mp3,x\nblob,y\n")
    (tmp_path / "day/blob").touch()
    assert [each.transcript for each in list_recordings(tmp_path / "day")] == ["x", "y"]
    (tmp_path / "metadata.csv").write_text("file_name,text\ngone.wav,x\n")
    with pytest.raises(BuildError, match=r"gone\.wav, which is not there"):
        list_recordings(tmp_path)
