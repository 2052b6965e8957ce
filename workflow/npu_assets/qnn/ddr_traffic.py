"""What the compiler says that each graph moves between the NPU and main memory (DDR)."""

import re
from collections.abc import Callable, Iterable

Traffic = dict[str, int]
"""`read`, `write`, `spill` and `fill`, in bytes for one run of a graph."""

_FIGURE = re.compile(rb"\b(read|write|spill|fill)(?:_total)?_bytes=(\d+)")
_RECORD, _CHATTER = b":onnxruntime", (b"[V", b"[I")
_COMPLAINT = b" <E> "  # ONNX Runtime logs even the compiler's errors as verbose
_KINDS = 4


def read_traffic(log: Iterable[bytes], show: Callable[[bytes], object]) -> list[Traffic]:
    """Read each graph's DDR traffic from a verbose log. `show` gets the warnings and errors."""
    graphs: list[Traffic] = []
    is_chatter = False
    for line in log:
        if (mark := line.find(_RECORD)) >= 0:
            is_chatter = line.endswith(_CHATTER, 0, mark)
        if not is_chatter or _COMPLAINT in line:
            show(line)
        elif b"_bytes=" in line and (found := _FIGURE.search(line)):
            if not graphs or len(graphs[-1]) == _KINDS:
                graphs.append({})
            graphs[-1][found[1].decode()] = int(found[2])
    return graphs
