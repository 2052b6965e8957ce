"""Attaching the QNN execution provider, which is a plug-in, to ONNX Runtime sessions."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import onnxruntime
import onnxruntime_qnn

from npu_assets.base.errors import BuildError

PROVIDER = "QNNExecutionProvider"


@cache
def _list_devices(name: str) -> list[Any]:
    onnxruntime.register_execution_provider_library(name, onnxruntime_qnn.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == name]
    if not devices:
        raise BuildError("The QNN provider offers no device on this host. Run `npu-assets doctor`.")
    return devices


def session_options(
    options: Mapping[str, str] | None = None,
    entries: Mapping[str, str] | None = None,
    name: str = PROVIDER,
) -> Any:
    """Return `SessionOptions` for the HTP backend: on x86 the compiler and emulator, else the NPU.

    The provider is registered as `name`, and starts the name of each graph that it compiles so.
    """
    session = onnxruntime.SessionOptions()
    session.log_severity_level = 3
    for key, value in (entries or {}).items():
        session.add_session_config_entry(key, value)
    backend = {"backend_path": onnxruntime_qnn.get_qnn_htp_path()}
    session.add_provider_for_devices(_list_devices(name)[:1], {**backend, **(options or {})})
    return session
