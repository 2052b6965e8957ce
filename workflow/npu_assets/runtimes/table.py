"""These runtimes can run a language model's bundle. `chat` takes the first that fits."""

from npu_assets.runtimes.genai import runtime as genai
from npu_assets.runtimes.genie import runtime as genie

RUNTIMES = {"genai": genai.RUNTIME, "genie": genie.RUNTIME}
