"""The inspect step: a context binary's metadata as JSON."""

from functools import partial
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.isolation import isolated
from npu_assets.qnn import sdk, system

_TIMEOUT_SECONDS = 300


def describe(binary: Path, sdk_root: Path | None = None) -> dict[str, Any]:
    """Return what qnn-context-binary-utility would write for a binary.

    The SDK at `sdk_root` reads what is too new for the built-in reader.
    """
    try:
        return isolated(partial(system.describe, binary), "the reader", timeout=_TIMEOUT_SECONDS)
    except BuildError as error:
        if sdk_root:
            return sdk.describe(binary, sdk.find_utility(sdk_root))
        raise BuildError(
            f"{binary.name} is not a whole QNN context binary: {str(error).rstrip('.')}. Copy or"
            " download it again."
        ) from error


def inspect(*, binary: Path, utility: Path | None = None, output: Path) -> None:
    """Write a context binary's metadata to `output`.

    `utility` is an SDK's program to use in place of the built-in reader.
    """
    if not binary.is_file():
        raise BuildError(f"{binary} is not a file. Name a context binary.")
    files.write_json(output, sdk.describe(binary, utility) if utility else describe(binary))


def inspect_all(*, binaries: Path, utility: Path | None, output: Path) -> None:
    """Write the metadata of each binary in a folder as `<stem>.json`."""
    output.mkdir()
    for binary in sorted(binaries.glob("*.bin")):
        inspect(binary=binary, utility=utility, output=output / f"{binary.stem}.json")
