"""What GenieX needs of a model. It has no x86 build, so nothing here has been run against it.

The conditions are those of three revisions of its open-source loader together, since its releases
do not say which they hold. Most of them it does not check, and it would give wrong text.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from npu_assets.llm.decoder_network import DecoderNetwork
from npu_assets.qnn.readback import Binaries

METADATA = "metadata.json"
MAX_BINARIES = 32

_GRAPH_NAME = re.compile(r"(?:[A-Za-z]+_)?ar\d+_cl\d+_\d+_of_\d+")
_LONGROPE_POSITIONS = 131_072


def find_graph_faults(binaries: Binaries, network: DecoderNetwork) -> Iterator[str]:
    """Say why GenieX cannot load these graphs, or would feed them wrongly."""
    if len(binaries) > MAX_BINARIES:
        yield (
            f"GenieX loads at most {MAX_BINARIES} binaries, and there are {len(binaries)}. Weight"
            " sharing, fewer contexts or a higher layers_per_part make fewer."
        )
    for name, binary in binaries.items():
        for graph in binary.graphs:
            if not _GRAPH_NAME.fullmatch(graph.name):
                yield (
                    "GenieX needs bare graph names such as token_ar1_cl4096_1_of_3, and the graph"
                    f" in {name} is called {graph.name}."
                )
                return
    if network.running_state:
        yield "GenieX carries only a KV cache, and this model has convolution or recurrent state."
    if not network.token[0].find_inputs("token_ids"):
        yield "GenieX feeds embeddings only to the vision-language families that it knows."


def find_rope_faults(encoding: Any, head_size: int) -> Iterator[str]:
    """Say why GenieX would not compute the tables that this `positional-encoding` stands for."""
    if not isinstance(encoding, Mapping):
        yield "The model has two kinds of RoPE, and GenieX would use neither."
        return
    if 2 * encoding.get("rope-dim", 0) != head_size:
        yield "GenieX applies RoPE to the whole of each head, and this model does not."
    scaling = encoding.get("rope-scaling", {})
    kind = scaling.get("rope-type")
    if kind == "longrope":
        assumed = _LONGROPE_POSITIONS / scaling["original-max-position-embeddings"]
        if not math.isclose(scaling["factor"], assumed, rel_tol=1e-3):
            yield f"GenieX scales long RoPE for {_LONGROPE_POSITIONS} positions, unlike this model."
    elif kind not in (None, "llama3"):
        yield f"GenieX would take the RoPE scaling '{kind}' for none."


def restate_dialog(dialog: Mapping[str, Any]) -> dict[str, Any]:
    """Return Genie's `dialog` as the block that GenieX's newest loader reads in its place."""
    model, context = dialog["engine"]["model"], dialog["context"]
    encoding = model["positional-encoding"]
    rope = {"rope_theta": encoding["rope-theta"]}
    if scaling := encoding.get("rope-scaling"):
        rope["rope_scaling"] = scaling
    return {
        "dialog_type": dialog["type"],
        "supports_vision": False,
        "ctx_bins": model["binary"]["ctx-bins"],
        "context": {
            "max_context_length": context["size"],
            "bos_token": context["bos-token"],
            "eos_token": context["eos-token"],
        },
        "positional_encoding": rope,
        "sampler": dialog["sampler"],
    }
