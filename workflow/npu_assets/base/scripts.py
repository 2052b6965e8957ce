"""Importing a file of scripts/, which is outside the package because it travels alone."""

import importlib.util
import sys
from types import ModuleType

from npu_assets.base.resources import ROOT

SCRIPTS = ROOT / "scripts"


def load_script(name: str) -> ModuleType:
    """Import scripts/<name>.py once, after the support module that the scripts share."""
    for needed in ("device_support", name):
        if needed not in sys.modules:
            spec = importlib.util.spec_from_file_location(needed, SCRIPTS / f"{needed}.py")
            assert spec and spec.loader
            sys.modules[needed] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[needed])
    return sys.modules[name]
