"""This puts GenieX behind the interface that all runtimes share. It has its own chat program."""

from npu_assets.runtimes.geniex.contract import METADATA
from npu_assets.runtimes.geniex.structure import check_geniex_structure
from npu_assets.runtimes.interface import LlmRuntime

RUNTIME = LlmRuntime(config=METADATA, check_structure=check_geniex_structure, start_chat=None)
