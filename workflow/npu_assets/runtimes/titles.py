"""Reports name the runtimes through this module, which loads none of them."""

from npu_assets.bundle.results import Check

TITLES = {"genai": "ONNX Runtime GenAI", "genie": "Genie", "geniex": "GenieX"}


def find_runtime(check: Check) -> str:
    """Name the runtime that a check is of. All but GenAI's checks start with that name."""
    first = check.name.rpartition("/")[2].partition("_")[0]
    return first if first in TITLES else "genai"
