"""The real whisper-tiny and whisper-small, on sentences that espeak-ng speaks."""

import json
import shutil

import pytest

import npu_assets
from support.speech import SENTENCES, speak, write_sentences, write_sound

pytestmark = [
    pytest.mark.opt_in("speech"),
    pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is missing"),
]
TINY = {"source": "local", "checkpoint": "openai/whisper-tiny", "chip": "x-elite"}


def build(project, name, entry):
    write_sentences(project / "sentences")
    project.configure({name: entry | {"validation": {"data": "sentences"}}})
    project.build(f"assets/{name}", f"twins/{name}", timeout=7200)
    checks = {check["name"]: check for check in project.report(name)["checks"]}
    [estimate] = npu_assets.estimate(name, workdir=project.folder)
    size = sum(path.stat().st_size for path in (project / f"assets/{name}").iterdir())
    assert estimate.bundle_mb == pytest.approx(size / 1e6, rel=0.15)
    return checks


def run(project, folder, path):
    return json.loads(project.cli("run", folder, "--audio", path, "--json").splitlines()[-1])


def test_tiny_gives_the_float_transcripts_through_its_twin_and_the_emulator(project):
    quality = build(project, "tiny", TINY)["quality"]["metrics"]
    assert quality["same_transcripts"] >= 19 and quality["recordings"] == 20
    assert project.report("tiny")["verdict"] == "emulated"
    assert run(project, "assets/tiny", "sentences/03.wav")["text"] == quality["samples"][3]["float"]

    write_sound(project / "long.flac", speak(" ".join(SENTENCES), speed=140), "flac")
    text = run(project, "twins/tiny", "long.flac")["text"].lower()
    assert all(word in text for word in ("winter", "piano", "computer"))
    spanish = "Buenos días, ¿cómo estás? Hoy vamos a comer en la casa de mi madre."
    write_sound(project / "es.mp3", speak(spanish, "es"), "mp3")
    assert run(project, "twins/tiny", "es.mp3")["language"] == "es"


def test_tiny_stays_close_to_float_on_a_chip_without_fp16(project):
    checks = build(project, "tiny", TINY | {"chip": "rb3-gen2"})
    assert checks["quality"]["metrics"]["kl"] < 0.004
    assert project.report("tiny")["verdict"] == "emulated"


def test_the_shipped_small_gives_the_float_transcripts_through_its_twin(project):
    checks = build(project, "whisper_small", {})
    assert checks["quality"]["metrics"]["same_transcripts"] >= 19
    assert checks["first_layers"]["status"] == "passed"
