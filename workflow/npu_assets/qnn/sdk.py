"""Where a QAIRT SDK keeps its files, and its reader in place of the built-in one."""

import os
import platform
import re
import tempfile
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.tools import run_tool

UTILITY = "qnn-context-binary-utility"
HOST = "x86_64-linux-clang"
BACKEND, EXTENSIONS = "libQnnHtp.so", "libQnnHtpNetRunExtensions.so"
DLC_LOADER = "libQnnModelDlc.so"
_CONVERTERS = {
    "dlc": ("qairt-converter", "qairt-quantizer"),
    "library": ("qnn-onnx-converter", "qnn-model-lib-generator"),
}
_OR_BUILT_IN = "or remove qnn_sdk_root to use the built-in reader."
_JUNK = ("startOpIndex", "endOpIndex")  # uninitialised in some SDKs, so no two runs would agree


def _require_files(sdk: Path, names: list[str]) -> list[Path]:
    if missing := [name for name in names if not (sdk / name).is_file()]:
        raise BuildError(
            f"qnn_sdk_root is {sdk}, which has no {missing[0]}. Name the folder of one whole"
            " SDK release, which holds bin/ and lib/, such as /opt/qairt/2.50.0.260101."
        )
    return [sdk / name for name in names]


def find_utility(sdk: Path) -> Path:
    """Return the path of the SDK's qnn-context-binary-utility for this host."""
    found = sorted(sdk.glob(f"bin/{platform.machine()}-*/{UTILITY}"))
    hosts = [path.parent.name for path in found if re.search("linux|ubuntu", path.parent.name)]
    return _require_files(sdk, [f"bin/{hosts[0] if hosts else HOST}/{UTILITY}"])[0]


def locate_library(sdk: Path, name: str) -> Path:
    """Return the absolute path of one of the SDK's x86-64 libraries."""
    return sdk.absolute() / "lib" / HOST / name


def compiler_files(sdk: Path, route: str) -> list[Path]:
    """Return the SDK's files that compiling by `route` uses. They stand for its version."""
    programs = (*_CONVERTERS[route], "qnn-context-binary-generator")
    libraries = (BACKEND, EXTENSIONS, *([DLC_LOADER] if route == "dlc" else []))
    names = [*(f"bin/{HOST}/{n}" for n in programs), *(f"lib/{HOST}/{n}" for n in libraries)]
    return _require_files(sdk, names)


def find_android_files(sdk: Path, hexagon: int) -> list[Path]:
    """Return qnn-net-run, and the libraries that it needs on an Android device with this NPU."""
    libraries = (BACKEND, "libQnnSystem.so", f"libQnnHtpV{hexagon}Stub.so")
    names = ["bin/aarch64-android/qnn-net-run", *(f"lib/aarch64-android/{n}" for n in libraries)]
    return _require_files(
        sdk, [*names, f"lib/hexagon-v{hexagon}/unsigned/libQnnHtpV{hexagon}Skel.so"]
    )


def read_sdk_version(sdk: Path) -> str | None:
    """Return the version in the SDK's sdk.yaml, if it gives one."""
    described = (sdk / "sdk.yaml").read_text("utf-8") if (sdk / "sdk.yaml").is_file() else ""
    found = re.search(r"^version:\W*([\d.]+)", described, re.MULTILINE)
    return found[1] if found else None


def _without_junk(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_junk(item) for key, item in value.items() if key not in _JUNK}
    return [_without_junk(item) for item in value] if isinstance(value, list) else value


def describe(binary: Path, utility: Path) -> dict[str, Any]:
    """Return a binary's metadata as the SDK's `utility` writes it, less uninitialised fields."""
    utility = utility.absolute()
    libraries = [utility.parents[2] / "lib" / utility.parent.name, os.getenv("LD_LIBRARY_PATH")]
    with tempfile.TemporaryDirectory() as scratch:
        json_file = Path(scratch, f"{binary.stem}.json")
        done = run_tool(
            [utility, "--context_binary", binary.absolute(), "--json_file", json_file],
            f"Unpack the SDK again so that its programs are executable, {_OR_BUILT_IN}",
            env={**os.environ, "LD_LIBRARY_PATH": ":".join(map(str, filter(None, libraries)))},
            on_line=str,
        )
        if not done.status and json_file.exists():
            return dict(_without_junk(files.read_json(json_file)))
    if missing := re.search(r"loading shared libraries: (\S+): cannot open", done.output):
        llvm = missing[1].startswith(("libc++", "libunwind"))
        fix = (
            "Install LLVM's C++ library (`sudo apt-get install libc++1`)" if llvm else "Install it"
        )
        raise BuildError(
            f"The SDK's {UTILITY} needs {missing[1]}, which this host lacks. {fix}, {_OR_BUILT_IN}"
        )
    said = " ".join(done.output.strip().splitlines()[-2:]).rstrip(".")
    raise BuildError(
        f"The SDK's {UTILITY} cannot read {binary.name}: it {done.ending}{said and f': {said}'}."
        f" Copy the binary again, use an SDK at least as new as its compiler, {_OR_BUILT_IN}"
    )
