"""Finding out, in seconds, everything that would stop an export hours later."""

import os
import shutil
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from npu_assets.base import host
from npu_assets.base.errors import BuildError, explain
from npu_assets.base.versions import parse_release
from npu_assets.config.entry import Entry, is_hub_id
from npu_assets.config.hub import HubExportEntry
from npu_assets.config.hub_models import EXPORTER_QAIRT, HubModel
from npu_assets.config.settings import Variant
from npu_assets.qnn.sdk import read_sdk_version

WITHOUT_AI_HUB = (
    "The way that needs no AI Hub account is `source: local`, which builds on this host from the"
    " Hugging Face checkpoint: for Llama 3.2 3B, build assets/llama32_3b_local."
)
_DEADLINE_SECONDS = 8
_MEMORY_SLACK_GB = 5  # the exporter's own allowance
_CONTAINER_SWAP = Path("/sys/fs/cgroup/memory.swap.max")

Probe = tuple[str, Callable[[], object]]
"""Whom a check asks, and the check, which raises a `BuildError` on a fault."""


def _run(probes: Sequence[Probe]) -> list[str]:
    """Run all at once. Both services' clients would retry for minutes, so none is waited out."""
    outcomes: dict[int, str] = {}

    def attempt(index: int) -> None:
        try:
            probes[index][1]()
            outcomes[index] = ""
        except (BuildError, OSError) as error:
            outcomes[index] = explain(error)
        except Exception as error:  # a library's own; its words could quote a token
            outcomes[index] = f"Asking {probes[index][0]} failed ({type(error).__name__})."

    threads = [threading.Thread(target=attempt, args=[i], daemon=True) for i in range(len(probes))]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + _DEADLINE_SECONDS
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    silent = (
        f"gave no answer in {_DEADLINE_SECONDS} s. Check the network and any proxy; if it is only"
        " slow, set `waive: [service]`."
    )
    found = (outcomes.get(index, f"{who} {silent}") for index, (who, _) in enumerate(probes))
    return [problem for problem in dict.fromkeys(found) if problem]


def explain_too_new(release: str, sdk: Path | None) -> str | None:
    """Say why binaries from the QAIRT `release` could not be read here, if it is a number."""
    if not (wanted := parse_release(release)[:2]):
        return None
    from onnxruntime_qnn.build_and_package_info import qnn_version

    newest = max(qnn_version, (sdk and read_sdk_version(sdk)) or "", key=parse_release)
    if wanted <= parse_release(newest)[:2]:
        return None
    readable = ".".join(map(str, parse_release(newest)[:2]))
    return (
        f"QAIRT {release} is newer than the runtime here, {readable}, which could not load the"
        f' export. Set qairt_version to "{readable}" or an earlier release.'
    )


def _make_account_probe(device: str | None, qairt: str | None, sdk: Path | None = None) -> Probe:
    from npu_assets.hub.client import Hub  # slow to import

    def check() -> None:
        hub = Hub(patience=0)
        offered = hub.call("list its QAIRT releases", hub.client.get_frameworks)
        if device:
            hub.find_device(device)
        releases = [framework for framework in offered if framework.name.upper() == "QAIRT"]
        chosen = [
            release.full_version
            for release in releases
            if qairt in (release.api_version, *release.api_tags)
            or f"{release.full_version}.".startswith(f"{qairt}.")
        ]
        if chosen and (fault := explain_too_new(chosen[0], sdk)):
            raise BuildError(f"qairt_version is {qairt}. {fault}")
        if qairt and not chosen:
            listed = ", ".join(f'"{release.api_version}"' for release in releases)
            raise BuildError(
                f"AI Hub does not offer QAIRT {qairt}. Set qairt_version to one of {listed}."
            )

    return "AI Hub", check


def _make_checkpoint_probe(checkpoint: str, revision: str | None) -> Probe:
    from npu_assets.fetch.huggingface import check_access  # slow to import

    def check() -> None:
        if is_hub_id(checkpoint):
            check_access(checkpoint, revision)
        elif not Path(checkpoint, "config.json").is_file():
            raise BuildError(f"The folder {checkpoint} has no config.json. Correct `checkpoint`.")

    return "Hugging Face", check


def measure_memory_gb() -> float:
    """Return the host's RAM and swap in GiB, as far as a container allows them."""
    import psutil  # slow to import

    swap = psutil.swap_memory().total
    with suppress(OSError, ValueError):
        swap = min(swap, int(_CONTAINER_SWAP.read_text()))
    return (host.memory_bytes() + swap) / 2**30


def _find_disk_problems(model: HubModel) -> Iterator[str]:
    """Name each disk that has too little room for the export.

    The exporter keeps the weights and its ONNX model under the home folder.
    """
    needs: dict[int, tuple[Path, int]] = {}
    store = Path(os.environ.get("QAIHM_STORE_ROOT") or Path.home())
    for folder, size in ((Path.cwd(), model.scratch_gb), (store, model.cache_gb)):
        if folder.is_dir():
            first, total = needs.get(folder.stat().st_dev, (folder, 0))
            needs[folder.stat().st_dev] = first, total + size
    for folder, size in needs.values():
        if (free := shutil.disk_usage(folder).free / 1e9) < size:
            yield (
                f"The export needs about {size} GB of disk at {folder}, which has {free:.0f} GB"
                " free. Free some, or set `waive: [disk]` to try anyway."
            )


def find_host_problems(model: HubModel | None, waived: Collection[str]) -> list[str]:
    """Say why this host could not finish an export of `model`."""
    found = []
    if model and model.memory_gb and "memory" not in waived:
        needed, present = model.memory_gb, measure_memory_gb()
        if present < needed - _MEMORY_SLACK_GB:
            found.append(
                f"The export needs {needed} GB of RAM and swap, and this host has {present:.0f}."
                " Add swap (under WSL, raise `memory` and `swap` in .wslconfig), or set"
                " `waive: [memory]` to try anyway."
            )
    if model and "disk" not in waived:
        found += _find_disk_problems(model)
    return found


def find_problems(
    variant: Variant[Entry], sdk: Path | None = None, *, resuming: bool = False
) -> list[str]:
    """List all that stands in the way of `variant`'s export, with each fix. It never raises.

    `resuming` leaves out what only the exporter needs.
    """
    entry = variant.entry
    if not isinstance(entry, HubExportEntry):
        return []
    checkpoint = _make_checkpoint_probe(entry.tokenizer_source, entry.revision)
    is_waived = "service" in entry.waive
    if resuming or entry.hub_jobs:
        return [] if is_waived else _run([_make_account_probe(None, None), checkpoint])
    qairt = entry.qairt_version or (None if entry.export_command else EXPORTER_QAIRT)
    probes = [_make_account_probe(variant.chip.hub_device, qairt, sdk), checkpoint]
    weights = entry.known.checkpoint if entry.known and not entry.export_command else None
    if weights and weights != entry.tokenizer_source:
        probes.append(_make_checkpoint_probe(weights, None))
    found = ([] if is_waived else _run(probes)) + find_host_problems(entry.known, entry.waive)
    if is_waived and qairt in ("default", "latest"):
        found.append(
            f"Only AI Hub can say which release `{qairt}` is, and `waive` forbids asking. Give"
            " qairt_version as a number."
        )
    if entry.export_command and not shutil.which(entry.export_command[0]):
        program = entry.export_command[0]
        found.append(f"There is no program {program}. Correct or remove export_command.")
    return found


def refuse(name: str, found: Sequence[str]) -> None:
    """Raise one error that lists the problems of the export `name`, if any were found."""
    if found:
        listed = "".join(f"\n  - {problem}" for problem in found)
        raise BuildError(f"{name} cannot be exported yet:{listed}\n{WITHOUT_AI_HUB}")
