"""Where the workflow's own files are: in the checkout, or beside the installed package."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
_INSTALLED = PACKAGE.with_name("npu_assets_workflow")

ROOT = _INSTALLED if _INSTALLED.is_dir() else PACKAGE.parent.parent
"""The folder that holds Snakefile, rules/, config/, envs/ and profiles/."""
