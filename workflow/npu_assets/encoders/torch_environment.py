"""Exports run in the locked environment of envs/torch.txt, or with a Python that the user names."""

import json
from functools import cache
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.base.tools import run_tool

VARIABLE = "NPU_ASSETS_TORCH_PYTHON"
_PACKAGES = ("torch", "transformers", "tokenizers", "onnx", "onnx-ir", "onnxscript", "pillow")
_REMEDY = f"Correct torch_python or ${VARIABLE}, or remove it to use the locked environment."
_OLDEST_TRANSFORMERS = 5
_LIST_VERSIONS = """
import json, sys
from importlib.metadata import distributions
print(json.dumps({n: d.version for n in sys.argv[1:] for d in list(distributions(name=n))[:1]}))
"""


@cache
def read_torch_versions(python: Path, *, with_peft: bool) -> dict[str, str]:
    """Return the versions of the packages that an export uses, and refuse a Python without them."""
    wanted = (*_PACKAGES, "peft") if with_peft else _PACKAGES
    command = [str(python), "-E", "-c", _LIST_VERSIONS, *wanted]
    done = run_tool(command, _REMEDY, cwd=Path("/"), on_line=str)
    try:
        versions: dict[str, str] = json.loads(done.output.rpartition("\n")[2])
    except ValueError:
        raise BuildError(f"{python} is not a working Python. {_REMEDY}") from None
    if missing := " ".join(name for name in wanted if name not in versions):
        raise BuildError(f"{python} lacks packages. Run: {python} -m pip install {missing}")
    if int(versions["transformers"].partition(".")[0]) < _OLDEST_TRANSFORMERS:
        raise BuildError(
            f"{python} has transformers {versions['transformers']}, and an export needs"
            f" {_OLDEST_TRANSFORMERS} or later. {_REMEDY}"
        )
    return versions
