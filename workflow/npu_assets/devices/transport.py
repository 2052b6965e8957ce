"""Every way to a device has this interface."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from npu_assets.devices.check_scripts import Run
from npu_assets.devices.job import Job
from npu_assets.devices.readiness import Facts


class Transport(ABC):
    """A transport is one way to run checks on a device.

    Its methods raise `BuildError` for anything that keeps a check from running.
    """

    address: str
    """The same for all entries that lead to one device."""
    has_python = True
    sent_bytes = 0

    @abstractmethod
    def probe(self, packages: Sequence[str]) -> Facts:
        """Reach the device, and change nothing on it."""

    @abstractmethod
    def run(self, job: Job) -> Iterator[Run]:
        """Send what the device lacks, and run the checks."""

    def close(self) -> None:
        """Release the connection, if the transport holds one."""
        return
