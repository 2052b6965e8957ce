"""The real SmolVLM-256M, on photographs that calibration did not see."""

import os
import subprocess

import numpy as np
import pytest

import npu_assets
from npu_assets.encoders.torch_environment import VARIABLE
from npu_assets.llm.divergence import kl_divergence
from npu_assets.qnn.emulator import one_cpu
from npu_assets.runtimes.genai.loading import load_model
from npu_assets.text.chat_settings import ChatSettings
from npu_assets.text.chat_template import Conversation
from npu_assets.text.tokenizer import Tokenizer
from npu_assets.vision.chat import load_decoder
from npu_assets.vision.chats import EVALUATION_PHOTOGRAPHS
from npu_assets.vision.prompts import PictureTokenizer, make_question, read_picture
from npu_assets.vision.tower_session import TowerSession
from npu_runner.sessions.genai import Images
from support.projects import REPOSITORY, Project

pytestmark = pytest.mark.opt_in("smolvlm")
NAME, QUESTION = "smolvlm_256m", "Describe this picture."


@pytest.fixture(scope="module")
def built(once):
    def make(folder):
        Project(folder).build(f"assets/{NAME}", f"twins/{NAME}", timeout=7200)

    return Project(once("smolvlm", make))


def find_photograph(project, name):
    return next(project.folder.rglob(name))


def see(folder, tower, photograph, question):
    said = Conversation("", [make_question(question, [read_picture(photograph)])])
    prompt = PictureTokenizer(Tokenizer(folder), tower.settings).encode(said)
    return prompt, tower.run(prompt.tiles)


@pytest.mark.skipif(VARIABLE not in os.environ, reason=f"{VARIABLE} is not set")
def test_the_twin_is_close_to_transformers_on_six_photographs(built, tmp_path):
    photographs = [find_photograph(built, name) for name in EVALUATION_PHOTOGRAPHS]
    [checkpoint] = built.folder.glob("build/fetch/SmolVLM*/")
    script = REPOSITORY / "tests/golden/describe_in_transformers.py"
    command = [os.environ[VARIABLE], script, checkpoint, QUESTION, tmp_path, *photographs]
    subprocess.run(command, check=True)
    twin, kl = built / f"twins/{NAME}", []
    tower, session = TowerSession(twin), load_model(twin).start()
    for photograph in photographs:
        wanted = np.load(tmp_path / f"{photograph.stem}.npz")
        prompt, rows = see(twin, tower, photograph, QUESTION)
        assert prompt.tokens == wanted["prompt"].tolist()
        images = Images(prompt.places, rows, prompt.rope_positions)
        session.append(session.prepare_for(prompt.tokens, images=images))
        got = session.force_reply(wanted["reply"][:-1].tolist())
        kl.append(kl_divergence(wanted["logits"], got))
        print(f"{photograph.name}: KL {kl[-1].mean():.4f} over {len(got)} tokens")
    print(f"All: KL {np.concatenate(kl).mean():.4f}")
    assert np.concatenate(kl).mean() <= 0.02


def test_the_twin_describes_photographs(built):
    checks = {check["name"]: check for check in built.report(NAME)["checks"]}
    said = [sample["twin"].lower() for sample in checks["pictures"]["metrics"]["samples"]]
    assert all(
        word in text for word, text in zip(("cat", "rocket", "coin", "eye"), said, strict=False)
    )
    cat = find_photograph(built, "chelsea.png")
    assert "cat" in built.cli("chat", f"twins/{NAME}", "--image", cat, "--prompt", QUESTION).lower()


def test_estimate_gives_the_bundle_s_size(built):
    [estimate] = npu_assets.estimate(NAME, workdir=built.folder)
    size = sum(path.stat().st_size for path in (built / f"assets/{NAME}").iterdir())
    assert estimate.bundle_mb == pytest.approx(size / 1e6, rel=0.15)


def test_the_whole_model_answers_on_the_emulator_under_each_runtime(built, tmp_path):
    """Both runtimes take their rows from the one tower.onnx, so its ten minutes are spent once."""
    project, unchecked = built.copy(tmp_path / "unshared"), {"twin": False, "emulator": False}
    project.configure({NAME: {"weight_sharing": False, "validation": unchecked}})
    project.build(f"assets/{NAME}", timeout=7200)
    bundle, cat = project / f"assets/{NAME}", find_photograph(built, "chelsea.png")
    with one_cpu():
        prompt, rows = see(bundle, TowerSession(bundle), cat, "What animal is this?")
        for runtime in ("genai", "genie"):
            reply = "".join(load_decoder(bundle, ChatSettings(), runtime).generate(prompt, rows, 6))
            print(f"{runtime}: {reply}")
            assert "cat" in reply.lower()
