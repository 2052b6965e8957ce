"""ONNX Runtime reaches the NPU, or on x86 its emulator, through the QNN execution provider.

The runtime is imported only when it is used, since Genie and LiteRT can do without it.
"""

import functools
import os
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any

PROVIDER = "QNNExecutionProvider"
SHARED_MEMORY = "enable_htp_shared_memory_allocator"
NPU_ONLY_OPTIONS = (SHARED_MEMORY, "htp_reused_io_limit_mb")
"""The emulator cannot honour these provider options."""


def locate_libraries() -> Path:
    """Return the folder of Qualcomm's libraries in the onnxruntime-qnn wheel."""
    import onnxruntime_qnn

    # The x64 Windows wheel has a folder of libraries for each processor, and picks one itself.
    return Path(onnxruntime_qnn.get_library_path()).parent


def expose_skel_libraries() -> None:
    """Tell the NPU where its half of the runtime is. Without that, work can move to the CPU."""
    folders = [str(locate_libraries()), os.environ.get("ADSP_LIBRARY_PATH")]
    os.environ["ADSP_LIBRARY_PATH"] = ";".join(filter(None, folders))


@functools.cache
def _list_devices() -> list[Any]:
    import onnxruntime
    import onnxruntime_qnn

    expose_skel_libraries()
    onnxruntime.register_execution_provider_library(PROVIDER, onnxruntime_qnn.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER]


def require_device(*, emulator: bool) -> Any:
    """Return the provider's device. On x86 that is the emulator, which must be asked for."""
    devices = _list_devices()
    npus = [device for device in devices if device.device.type.name == "NPU"]
    is_arm = sysconfig.get_platform().endswith(("arm64", "aarch64"))
    if not (npus or (devices and (is_arm or emulator))):
        raise RuntimeError(
            "The QNN provider finds no NPU. Install the NPU driver (on Linux, libcdsprpc.so and"
            " access to /dev/fastrpc-*), or mark an x86 machine `emulator: true`."
        )
    return (npus or devices)[0]


def make_session_options(provider_options: Mapping[str, str], *, emulator: bool) -> Any:
    """Return ONNX Runtime's `SessionOptions` for the HTP backend."""
    import onnxruntime
    import onnxruntime_qnn

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    backend = {"backend_path": onnxruntime_qnn.get_qnn_htp_path()}
    device = require_device(emulator=emulator)
    options.add_provider_for_devices([device], {**backend, **provider_options})
    return options


def open_wrapper(wrapper: Path, beside_binary: Path, options: Any) -> Any:
    """Open an `InferenceSession` on an EPContext wrapper that lies apart from its context binary.

    The wrapper names its binary by a bare name, which is looked up beside `beside_binary`.
    """
    import onnxruntime

    options.add_session_config_entry("ep.context_file_path", str(beside_binary))
    return onnxruntime.InferenceSession(wrapper.read_bytes(), options, enable_fallback=False)
