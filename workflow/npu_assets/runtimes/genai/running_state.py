"""GenAI owns a hybrid's convolution and recurrent state too, in buffers that it keeps for those.

They start as zero bytes, which must stand for real zeros. So a buffer holds each code XOR its zero
point. That also keeps the NPU from reading and writing the same buffer.
"""

import numpy as np

from npu_assets.base.onnx_graph import Builder
from npu_assets.qnn.ports import Port, StateId

PAST = {"conv": "past.%d.conv", "recurrent": "past.%d.recurrent"}
PRESENT = {"conv": "present.%d.conv", "recurrent": "present.%d.recurrent"}


def read_running_state(builder: Builder, port: Port, state: StateId) -> None:
    """Take GenAI's buffer as an input, and give its content to the graph's `port`."""
    stored = builder.input(PAST[state.kind] % state.layer, port.dtype, port.shape)
    codes = builder.declare(port.name, port.dtype, port.shape)
    builder.op("BitwiseXor", stored, np.array(port.zero_point, port.dtype), out=codes)


def write_running_state(builder: Builder, port: Port, state: StateId) -> None:
    """Output what the graph's `port` gives as the new content of GenAI's buffer."""
    codes = builder.declare(port.name, port.dtype, port.shape)
    stored = builder.output(PRESENT[state.kind] % state.layer, port.dtype, port.shape)
    builder.op("BitwiseXor", codes, np.array(port.zero_point, port.dtype), out=stored)
