import subprocess
from importlib.metadata import version

import pytest
import yaml

from support import resnet
from support.board_rig import manifest_of
from support.projects import REPOSITORY


def agreement(project, name):
    report = project.report(name)
    assert report["verdict"] == "emulated"
    assert manifest_of(project / f"assets/{name}")["settings"]["precision"] == "w8a16"
    (check,) = (check for check in report["checks"] if check["name"] == "agreement")
    print(check["detail"])
    return check["metrics"]


@pytest.mark.opt_in("minilm")
def test_the_shipped_minilm_entry_keeps_its_embeddings(project):
    project.build("assets/minilm", timeout=3600)
    assert agreement(project, "minilm")["cosine"] >= 0.99


@pytest.mark.opt_in("resnet")
def test_resnet18_keeps_its_logits_and_its_top_class(project, tmp_path):
    (tmp_path / "resnet").mkdir()
    project.configure({"resnet18": resnet.write(tmp_path / "resnet")})
    project.build("assets/resnet18", timeout=3600)
    assert agreement(project, "resnet18")["sqnr_db"]["logits"] >= 35


@pytest.mark.opt_in("whisper")
def test_whispers_encoder_gives_the_float_transcript(project, tmp_path):
    runtime = [f"{name}=={version(name)}" for name in ("onnxruntime", "onnxruntime-qnn")]
    python = resnet.torch_environment(tmp_path / "torch", "transformers==5.27.1", "scipy", *runtime)
    examples = REPOSITORY / "config/examples"
    script = [python, examples / "whisper_encoder.py"]
    subprocess.run([*script, "export", project / "whisper"], check=True)
    project.configure(yaml.safe_load((examples / "whisper.yaml").read_text())["models"])
    project.build("assets/whisper_encoder", timeout=3600)
    said = subprocess.check_output(
        [*script, "transcribe", project / "assets/whisper_encoder"], text=True
    )
    wanted, found = (line.partition(":")[2].strip() for line in said.splitlines()[-2:])
    print(said)
    assert found == wanted
    assert "open the window" in found
