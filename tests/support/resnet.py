"""ResNet-18 with photographs and an entry for it: python -m support.resnet FOLDER."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download

from support import photographs
from support.board_rig import download_wheel


def torch_environment(folder, *packages):
    """A throwaway environment's Python."""
    python = folder / "bin/python"
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    install = [sys.executable, "-m", "uv", "pip", "install", "-q", "--python", python]
    subprocess.run([*install, "torch==2.13.0", "onnx", "numpy", *packages], check=True)
    return python


def write(folder):
    with tempfile.TemporaryDirectory() as scratch:
        python = torch_environment(Path(scratch, "torch"), "safetensors")
        weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
        script = Path(__file__).with_name("export_resnet.py")
        subprocess.run([python, script, weights, folder / "resnet18.onnx"], check=True)
        wheel = download_wheel("scikit-image==0.26.0", Path(scratch, "wheel"))
        photographs.write_crops(wheel, photographs.FOR_CALIBRATION, 4, folder / "calibration")
        photographs.write_crops(wheel, photographs.FOR_EVALUATION, 2, folder / "evaluation")
    return {
        "source": "onnx",
        "path": str(folder / "resnet18.onnx"),
        "shapes": {"batch": 1},
        "calibration": str(folder / "calibration"),
        "preprocessing": {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
        "chip": "rb3-gen2",
        "validation": {"data": str(folder / "evaluation"), "min_sqnr_db": 25},
    }


if __name__ == "__main__":
    where = Path(sys.argv[1]).resolve()
    (where / "entry.json").write_text(json.dumps(write(where)))
