"""A toy Whisper goes through the real compiler at both precisions, and each check can fail."""

import json
import shutil
from functools import partial

import numpy as np
import onnxruntime_genai as og
import openai
import pytest

import npu_assets
from npu_assets import cli
from npu_assets.base.errors import BuildError
from npu_assets.base.resources import PACKAGE
from npu_assets.bundle.manifest import read_manifest
from npu_assets.bundle.results import read_checks
from npu_assets.config.load import load_config
from npu_assets.flow.input_checks import check_inputs
from npu_assets.flow.pins import Pinboard
from npu_assets.flow.plans import make_plan
from npu_assets.media.sound import encode_mp3, read_sound
from npu_assets.qnn.metadata import read_metadata
from npu_assets.speech import emulator_level, twin_level
from npu_assets.speech.folder import write_twin
from npu_assets.speech.reference import FloatWhisper
from npu_assets.speech.structure import check_speech_structure
from npu_assets.speech.tokenizer import read_tokenizer
from npu_assets.speech.transcriber import Transcriber, load_whisper
from npu_runner.checks.harness import Job
from npu_runner.checks.speech import check_speed, check_transcript
from npu_runner.log_mel import compute_log_mel
from npu_runner.scoring.logits import TwinRecording
from npu_runner.sessions.genai import register_provider
from npu_runner.sessions.whisper import WhisperSession
from npu_runner.transcription import decode_recording, list_text_tokens
from support.cards import run_python_programs
from support.projects import Project
from support.served import serving
from support.speech import CONFIG, EOS, TOY_WHISPER, make_chirp, write_sound, write_whisper

JUDGED = {"data": "heard", "tasks": "tasks.jsonl", "max_task_drop": 0, "max_wer_rise": 0}
ENTRIES = {
    "board": TOY_WHISPER | {"chip": "rb3-gen2", "devices": ["here"], "validation": JUDGED},
    "laptop": TOY_WHISPER | {"layers_per_part": 1, "validation": JUDGED | {"emulator_minutes": 0}},
}


def transcribe_in_float(checkpoint, samples, language=None):
    model = FloatWhisper(checkpoint)
    tokens = list_text_tokens(list(decode_recording(model, samples, language)), model.prompting)
    return read_tokenizer(checkpoint, model.prompting).decode(tokens).strip()


@pytest.fixture(scope="module")
def built(once):
    def make(folder):
        project, checkpoint = Project(folder), write_whisper(folder / "whisper")
        (project / "heard").mkdir()
        chirp = write_sound(project / "heard/<b>chirp.wav", make_chirp(3))
        said = transcribe_in_float(checkpoint, read_sound(chirp))
        chirp.with_suffix(".txt").write_text(said)
        shutil.copy(chirp, project / "chirp.wav")
        (project / "tasks.jsonl").write_text(json.dumps({"audio": "chirp.wav", "equals": said}))
        project.configure(ENTRIES, devices={"here": {"transport": "local", "emulator": True}})
        project.build("assets/board", "assets/laptop", "twins/board", "twins/laptop")

    return Project(once("whisper", make))


def find_checks(project, name):
    return {check["name"]: check for check in project.report(name)["checks"]}


def find_result(project, rule, precision="w8a16"):
    [found] = (
        path
        for path in project.folder.glob(f"build/{rule}/[!.]*")
        if path.is_dir() and (precision in path.name or rule == "float_speech")
    )
    return found


def test_a_chip_without_fp16_gets_w8a16_and_passes_on_the_emulator_and_a_device(built):
    checks = find_checks(built, "board")
    assert read_manifest(built / "assets/board").settings["precision"] == "w8a16"
    assert built.report("board")["verdict"] == "emulated"
    wanted = {"links", "wrappers", "held_out_sound", "word_errors", "tasks", "here/replay"}
    assert {checks[name]["status"] for name in wanted | {"here/agreement"}} == {"passed"}
    assert (
        checks["quality"]["metrics"]["kl"] < 0.002
        and checks["agreement"]["metrics"]["mean_kl"] < 0.003
    )
    assert checks["word_errors"]["metrics"]["wer"] == 0


def test_a_model_that_is_not_emulated_whole_earns_only_the_twin_s_verdict(built):
    checks = find_checks(built, "laptop")
    assert read_manifest(built / "assets/laptop").settings["precision"] == "fp16"
    assert built.report("laptop")["verdict"] == "twin"
    assert checks["quality"]["metrics"]["kl"] < 1e-4
    assert list(checks["first_layers"]["metrics"]["sqnr_db"]) == [
        "encoder_1",
        "decoder_1",
        "decoder_2",
    ]
    assert "left out encoder_2" in checks["whole_model"]["detail"]


@pytest.mark.parametrize(("name", "dtype"), [("board", "uint8"), ("laptop", "float16")])
def test_both_graphs_hold_the_cross_cache_in_one_small_encoding(built, name, dtype):
    [encoder], [decoder] = (
        read_metadata(built / f"assets/{name}/{part}.json").graphs
        for part in ("encoder_2", "decoder_1")
    )
    taken = [tensor for tensor in decoder.inputs if tensor.name.startswith("cross_")]
    assert taken and set(taken) <= set(encoder.outputs)
    assert {tensor.dtype for tensor in taken} == {dtype}


def test_the_report_plays_the_sound_beside_both_transcripts(built):
    page = (built / "reports/board/report.html").read_text()
    assert page.count('<audio controls src="data:audio/mpeg;base64,') == 2
    assert "media-src data:" in page and "word error rate" in page
    assert "&lt;b&gt;chirp.wav" in page and "<b>chirp" not in page


def test_run_and_the_programs_of_the_readme_give_the_float_transcript(built):
    chirp, wanted = built / "chirp.wav", (built / "heard/<b>chirp.txt").read_text()
    for folder in ("assets/board", "twins/laptop"):
        assert run_python_programs(built / folder, chirp) == [wanted, wanted]
        printed = built.cli("run", folder, "--audio", chirp, "--json").splitlines()[-1]
        assert json.loads(printed)["text"] == wanted
    assert "Give it --audio" in built.cli("run", "twins/board", "--text", "hi", succeeds=False)
    assert "npu-assets run" in built.cli("chat", "twins/board", "--prompt", "hi", succeeds=False)


def test_the_readme_s_program_for_genai_refuses_what_it_would_cut_off(built, tmp_path):
    long = write_sound(tmp_path / "long.wav", make_chirp(31))
    with pytest.raises(AssertionError, match="30 seconds at a time"):
        run_python_programs(built / "twins/laptop", long, having="onnxruntime_genai")


def test_a_sound_that_is_loudest_at_its_very_start_gets_the_float_logits(built):
    click = np.float32([0.9] * 40 + [0] * 8000)
    got, wanted = (
        model.start(click).logits()
        for model in (load_whisper(built / "twins/laptop"), FloatWhisper(built / "whisper"))
    )
    np.testing.assert_allclose(got, wanted, atol=0.01)


def test_genai_s_own_processor_gives_whisper_s_spectrogram(built):
    processor = og.Model(str(built / "twins/laptop")).create_multimodal_processor()
    inputs = processor(["<|startoftranscript|>"], audios=og.Audios.open(str(built / "chirp.wav")))
    [features] = inputs["audio_features"].as_numpy()
    wanted = compute_log_mel(read_sound(built / "chirp.wav"), len(features))
    assert np.abs(features - wanted).mean() < 1e-3


def test_a_transcriber_makes_up_no_words_for_silence(built):
    found = Transcriber(built / "twins/laptop").transcribe(np.zeros(100, np.float32))
    assert (found.text, found.language) == ("", None)


def test_a_transcriber_takes_more_than_30_seconds(built):
    transcriber, checkpoint = Transcriber(built / "twins/laptop"), built / "whisper"
    long = np.concatenate([make_chirp(20), make_chirp(20, pitch=900)])
    found = transcriber.transcribe(long)
    assert found.text == transcribe_in_float(checkpoint, long) and found.seconds == 40
    assert len(found.text) > len(transcribe_in_float(checkpoint, long[:320000]))


def test_the_server_transcribes_an_upload_in_the_language_given(built, tmp_path):
    (short := tmp_path / "short.mp3").write_bytes(encode_mp3(make_chirp(2)))
    wanted = transcribe_in_float(built / "whisper", read_sound(short), "de")
    with serving(built / "twins/laptop") as server:
        send = partial(server.connect().audio.transcriptions.create, model="laptop", file=short)
        german = send(language="German", response_format="verbose_json")
        assert (german.language, german.text) == ("de", wanted)
        assert send(language="de").text == wanted
        assert send(language="de", response_format="text") == f"{wanted}\n"
        for options, words in (
            ({"language": "fr"}, "Name one of de, en, hi"),
            ({"file": b"no sound"}, "damaged or no sound file"),
            ({"response_format": "srt"}, "response_format"),
        ):
            with pytest.raises(openai.BadRequestError, match=words):
                send(**options)


def test_a_device_times_the_encoder_and_the_decoder(built, monkeypatch):
    monkeypatch.setattr("npu_runner.checks.speech._TIMED_RUNS", 1)
    monkeypatch.setattr("npu_runner.checks.speech._TIMED_TOKENS", 1)
    register_provider()
    job = Job(built / "assets/board", None, {}, True, ["burst"])
    [row] = check_speed(job, make_chirp(1))["metrics"]["speed"]
    assert row["label"] == "burst" and {"first_token_s", "tokens_per_s"} <= row.keys()


def test_a_device_that_gives_no_words_fails_its_answers(built, monkeypatch):
    model, samples = load_whisper(built / "twins/board"), read_sound(built / "chirp.wav")
    twin = TwinRecording.read(find_result(built, "record_speech"))
    assert check_transcript(model, samples, twin, "chirp")["status"] == "passed"
    monkeypatch.setattr(WhisperSession, "logits", lambda _: np.eye(CONFIG["vocab_size"])[EOS])
    assert check_transcript(model, samples, twin, "chirp")["status"] == "failed"


def check_twin(built, twin, output, calibration):
    twin_level.check(
        twin=twin,
        in_float=find_result(built, "float_speech"),
        data=built / "heard",
        tasks=built / "tasks.jsonl",
        calibration=calibration,
        max_kl=0.02,
        max_wer_rise=0,
        max_task_drop=0,
        output=output,
    )
    return {check.name for check in read_checks(output) if check.status == "failed"}


def test_wrong_weights_and_calibrated_recordings_fail_the_twin_level(built, tmp_path):
    graphs = shutil.copytree(find_result(built, "speech_graphs"), tmp_path / "graphs")
    tables = dict(np.load(graphs / "embedding.npz"))
    np.savez(graphs / "embedding.npz", **tables | {"positions": tables["positions"][::-1]})
    write_twin(graphs=graphs, checkpoint=built / "whisper", output=tmp_path / "twin")
    failed = check_twin(
        built, tmp_path / "twin", tmp_path / "a.json", PACKAGE / "media/sounds/calibration"
    )
    assert failed == {"quality", "word_errors", "tasks"}
    assert check_twin(built, built / "twins/board", tmp_path / "b.json", built / "heard") == {
        "held_out_sound"
    }


@pytest.mark.parametrize(("minutes", "name"), [(5, "agreement"), (0, "first_layers")])
def test_results_that_are_not_the_twin_s_fail_on_the_emulator(built, tmp_path, minutes, name):
    recorded = shutil.copytree(find_result(built, "record_speech"), tmp_path / "recorded")
    np.save(recorded / "logits.npy", np.load(recorded / "logits.npy")[::-1])
    replay = shutil.copytree(find_result(built, "speech_replay"), tmp_path / "replay")
    case = dict(np.load(replay / "encoder_1.npz"))
    np.savez(replay / "encoder_1.npz", **case | {"out0": case["out0"][:, ::-1]})
    emulator_level.check(
        bundle=built / "assets/board",
        recorded=recorded,
        replay=replay,
        max_kl=0.02,
        minutes=minutes,
        output=tmp_path / "checks.json",
    )
    assert [c.name for c in read_checks(tmp_path / "checks.json") if c.status == "failed"] == [name]


def test_an_encoder_of_another_build_fails_the_structure_level(built, tmp_path):
    bundle = shutil.copytree(built / "assets/board", tmp_path / "bundle")
    for name in ("encoder_2.bin", "encoder_2.json"):
        shutil.copy(built / "assets/laptop" / name, bundle)
    (bundle / "decoder.onnx").unlink()
    checks = {c.name: c for c in check_speech_structure(bundle, read_manifest(bundle), None, None)}
    assert checks["links"].status == checks["wrappers"].status == "failed"
    assert "cross_key_0 is" in checks["links"].detail


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"precision": "w4a16"}, "Whisper has no w4a16"),
        ({"precision": "fp16", "chip": "rb3-gen2"}, "has no fp16"),
        ({"context_length": 512}, "`context_length` does not apply"),
        ({"runtime": {"low_memory": True}}, "runtime.low_memory"),
        ({"validation": {"data": "whisper"}}, "holds no sound file"),
        ({"validation": {"data": "whisper/config.json"}}, "damaged or no sound file"),
    ],
)
def test_a_faulty_entry_is_refused_before_any_job(built, monkeypatch, settings, words):
    monkeypatch.chdir(built.folder)
    config = load_config(overrides={"models": {"m": TOY_WHISPER | settings}})
    with pytest.raises(BuildError, match=words):
        check_inputs(make_plan(config.variants["m"], Pinboard(config, recording=False)))


def test_a_task_s_recording_counts_in_its_hash(built, tmp_path, monkeypatch):
    monkeypatch.chdir(built.copy(tmp_path / "copy").folder)

    def hash_tasks():
        config = load_config()
        return make_plan(config.variants["board"], Pinboard(config, recording=False)).tasks.sha256

    before = hash_tasks()
    write_sound("chirp.wav", make_chirp(1))
    assert hash_tasks() != before


def test_estimate_gives_qualcomm_s_speed_for_a_size_that_it_publishes(project, monkeypatch, capsys):
    sizes = {"d_model": 384, "encoder_layers": 4, "decoder_layers": 4, "vocab_size": 51865}
    config = json.loads((write_whisper(project / "whisper") / "config.json").read_text())
    (project / "whisper/config.json").write_text(json.dumps(config | sizes))
    project.configure({"a": TOY_WHISPER, "b": TOY_WHISPER | {"chip": "rb3-gen2"}})
    laptop, board = npu_assets.estimate("a", "b", workdir=project.folder)
    assert laptop.speed[0]["encoder_ms"] == pytest.approx(25, abs=3) and not board.speed
    assert board.bundle_mb < laptop.bundle_mb
    monkeypatch.chdir(project.folder)
    assert cli.main(["estimate", "a"]) == 0 and "to encode 30 seconds" in capsys.readouterr().out
