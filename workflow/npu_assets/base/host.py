"""Facts about the machine that builds."""

import os
from contextlib import suppress
from pathlib import Path

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def under_wsl() -> bool:
    """Tell whether this is the Windows Subsystem for Linux."""
    return "WSL_DISTRO_NAME" in os.environ or "microsoft" in os.uname().release.lower()


def memory_bytes() -> int:
    """Return the machine's memory, or its container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def file_system(folder: Path) -> str:
    """Return the type of the file system that holds `folder`, such as "ext4"."""
    import psutil  # every step imports this module, and few need that one

    place = folder.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if place.is_relative_to(m.mountpoint)]
    # Of two mounts on one folder, the later is the one that shows.
    return max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype if mounts else "unknown"
