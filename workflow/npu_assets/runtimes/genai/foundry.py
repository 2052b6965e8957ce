"""Foundry Local runs a bundle through GenAI, and finds it by one more file."""

from pathlib import Path

from npu_assets.base import files

MODEL_FILE = "inference_model.json"


def name_in_foundry(name: str) -> str:
    """Return a bundle's name in Foundry Local. With `qnn-npu` in it, the provider is asked for."""
    return f"{name}-qnn-npu"


def write_model_file(bundle: Path, name: str) -> None:
    """Write the file. It has no `PromptTemplate`, since the tokenizer's own template is used."""
    files.write_json(bundle / MODEL_FILE, {"Name": f"{name_in_foundry(name)}:1"})
