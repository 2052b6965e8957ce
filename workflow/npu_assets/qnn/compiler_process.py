"""What runs in the compiler's own process. One starts for each binary, so it imports little."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import onnxruntime

from npu_assets.base.errors import BuildError
from npu_assets.base.ort_messages import format_ort_error
from npu_assets.qnn.bare_names import cut_graph_names
from npu_assets.qnn.provider import PROVIDER, session_options

# A session's level tells the compiler what to say. All of that is then logged as verbose.
_VERBOSE, _INFO = 0, 1


def run_compiler(
    models: Sequence[Path],
    names: Sequence[str],
    chip: str,
    options: Mapping[str, str],
    folder: Path,
    whole: bool,
    traffic: bool,
) -> None:
    """Leave the binary in `folder`. With `whole`, no operator may stay on the CPU."""
    # Each of many thousand calls wakes another thread, which need not displace the caller for it.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    onnxruntime.set_default_logger_severity(_VERBOSE)
    if names:
        cut_graph_names(names)
    sessions = []
    for number, model in enumerate(models, 1):
        entries = {
            "ep.context_enable": "1",
            "ep.context_embed_mode": "0",
            "ep.context_file_path": str(folder / f"graph_{number}.onnx"),
            "session.disable_cpu_ep_fallback": str(int(whole)),
        }
        if len(models) > 1:
            entries["ep.share_ep_contexts"] = "1"
            entries["ep.stop_share_ep_contexts"] = str(int(number == len(models)))
        settings = session_options(options, entries, names[number - 1] if names else PROVIDER)
        settings.intra_op_num_threads = 1
        if traffic:
            settings.log_severity_level = _INFO
        # A graph is named after a hash of its model's path. This one is the same in every folder.
        os.chdir(model.parent)
        path = f"/proc/self/cwd/{model.name}"
        try:
            sessions.append(onnxruntime.InferenceSession(path, settings, enable_fallback=False))
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base
            reason = format_ort_error(error)
            if "fallback to CPU EP has been explicitly disabled" in reason:
                reason = "its NPU cannot run every operator at this precision"
            raise BuildError(
                f"Cannot compile {model.name} for {chip}: {reason}. "
                "The compiler's own messages are in the log."
            ) from None
