"""This puts Genie behind the interface that all runtimes share."""

from npu_assets.runtimes.genie import chat
from npu_assets.runtimes.genie.genie_config import CONFIG
from npu_assets.runtimes.genie.structure import check_genie_structure
from npu_assets.runtimes.interface import LlmRuntime

RUNTIME = LlmRuntime(config=CONFIG, check_structure=check_genie_structure, start_chat=chat.Chat)
