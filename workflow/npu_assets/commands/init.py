"""Write a starter config into the working directory.

It writes `config/config.yaml`, the schema beside it, and a `.gitignore` if there is none.
"""

import argparse
from pathlib import Path

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.resources import ROOT
from npu_assets.config.load import PROJECT_CONFIG

_MADE = (".snakemake", "assets", "build", "dist", "journals", "kits", "logs", "reports", "twins")


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare nothing, since the command takes no arguments."""


def run(args: argparse.Namespace) -> int:
    """Write the starter config, its schema, and a .gitignore if there is none."""
    if PROJECT_CONFIG.exists():
        raise BuildError(f"{PROJECT_CONFIG} exists already. Edit it, or move it away first.")
    for source, target in (("schema.json", "schema.json"), ("starter.yaml", PROJECT_CONFIG.name)):
        with files.staged(PROJECT_CONFIG.with_name(target)) as draft:
            files.copy(ROOT / "config" / source, draft)
    ignored = Path(".gitignore")
    if not ignored.exists():
        ignored.write_text("".join(f"/{name}/\n" for name in _MADE))
    print(f"Wrote {PROJECT_CONFIG}. Next: npu-assets build my_model")
    return 0
