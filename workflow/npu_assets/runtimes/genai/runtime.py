"""This puts ONNX Runtime GenAI behind the interface that all runtimes share."""

from npu_assets.runtimes.genai import chat
from npu_assets.runtimes.genai.genai_config import CONFIG
from npu_assets.runtimes.genai.structure import check_genai_structure
from npu_assets.runtimes.interface import LlmRuntime

RUNTIME = LlmRuntime(config=CONFIG, check_structure=check_genai_structure, start_chat=chat.start)
