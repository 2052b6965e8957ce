"""What the compiler says that each graph moves between the NPU and main memory (DDR)."""

import re
from collections.abc import Callable, Iterable

Traffic = dict[str, int]
"""`read`, `write`, `spill` and `fill`, in bytes for one run of a graph."""

_FIGURE = re.compile(rb"\b(read|write|spill|fill)(?:_total)?_bytes=(\d+)")
_CHATTER = re.compile(rb"\[[VI]:onnxruntime")
_KINDS = 4


def read_traffic(log: Iterable[bytes], show: Callable[[bytes], object]) -> list[Traffic]:
    """From a verbose log, for each graph in its order. `show` gets the warnings and errors."""
    graphs: list[Traffic] = []
    is_chatter = False
    for line in log:
        is_chatter = bool(_CHATTER.search(line)) or (is_chatter and b":onnxruntime" not in line)
        if not is_chatter:
            show(line)
        elif found := _FIGURE.search(line):
            if not graphs or len(graphs[-1]) == _KINDS:
                graphs.append({})
            graphs[-1][found[1].decode()] = int(found[2])
    return graphs
