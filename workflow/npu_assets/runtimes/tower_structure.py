"""This structure check covers a bundle's vision tower, and what joins it to the decoder."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import numpy_helper

from npu_assets.bundle.results import Check, judge
from npu_assets.llm.decoder_network import DecoderNetwork
from npu_assets.qnn.binary_checks import LEVEL, find_wrapper_faults
from npu_assets.qnn.readback import Binaries
from npu_assets.qnn.tensor_names import EMBEDDING_TABLE, TOWER_CHAIN
from npu_assets.runtimes.chains import find_link_faults


def _find_row_faults(wrapper: Path, network: DecoderNetwork) -> Iterator[str]:
    graph, port = onnx.load(wrapper).graph, network.embedding_ports[0]
    constants = {tensor.name: tensor for tensor in graph.initializer}
    given = [numpy_helper.to_array(constants[name]).item() for name in graph.node[-1].input[1:]]
    if given != [port.scale, port.zero_point]:
        yield f"{wrapper.name} encodes its rows by {given}, but {port.name} is {port.encoding}."
    if (wrapper.parent / EMBEDDING_TABLE).stat().st_size != network.vocab_size * port.nbytes:
        yield f"{EMBEDDING_TABLE} has not a row for each of the {network.vocab_size} tokens."


def check_tower(bundle: Path, binaries: Binaries, network: DecoderNetwork) -> Check:
    """Check that the tower's parts fit each other, its wrapper, and the decoder's input."""
    wrapper = bundle / f"{TOWER_CHAIN}.onnx"
    faults = [*find_link_faults(binaries), *find_wrapper_faults(wrapper, binaries)]
    faults = faults or list(_find_row_faults(wrapper, network))
    success = (
        "The tower's parts fit together, and its rows have the encoding of the decoder's input."
    )
    return judge("tower_links", LEVEL, faults, success)
