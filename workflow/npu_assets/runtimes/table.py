"""These runtimes can run a language model's bundle. `chat` takes the first that fits."""

from npu_assets.runtimes.genai import runtime as genai
from npu_assets.runtimes.genie import runtime as genie
from npu_assets.runtimes.geniex import runtime as geniex

RUNTIMES = {"genai": genai.RUNTIME, "genie": genie.RUNTIME, "geniex": geniex.RUNTIME}
