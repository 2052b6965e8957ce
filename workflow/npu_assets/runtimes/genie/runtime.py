"""Genie behind the interface that all runtimes share."""

from npu_assets.runtimes.genie import chat
from npu_assets.runtimes.genie.genie_config import CONFIG
from npu_assets.runtimes.genie.structure import genie_checks
from npu_assets.runtimes.interface import LlmRuntime

RUNTIME = LlmRuntime(config=CONFIG, check_structure=genie_checks, start_chat=chat.Chat)
