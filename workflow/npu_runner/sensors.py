"""Memory and temperature are read beside each timing."""

import ctypes
import sys
from contextlib import suppress
from pathlib import Path


def read_peak_memory_mb() -> float:
    """Return the most memory that this process has held, without the NPU driver's buffers."""
    if sys.platform == "win32":
        # PROCESS_MEMORY_COUNTERS: two 32-bit fields, then eight sizes, of which this is the first.
        counters = (ctypes.c_size_t * 9)()
        own_process = ctypes.c_void_p(-1)
        ctypes.windll.psapi.GetProcessMemoryInfo(own_process, counters, ctypes.sizeof(counters))
        return counters[1] / 1e6
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def read_temperature_c(zones: Path = Path("/sys/class/thermal")) -> float | None:
    """Read the NPU's hottest sensor, or else the chip's. Windows shows none to a plain user."""
    readings = []
    for zone in zones.glob("thermal_zone*"):
        with suppress(OSError, ValueError):
            degrees = int((zone / "temp").read_text()) / 1000
            is_npu = any(part in (zone / "type").read_text() for part in ("nsp", "cdsp", "npu"))
            if 0 < degrees < 150:
                readings.append((is_npu, degrees))
    return max(readings)[1] if readings else None
