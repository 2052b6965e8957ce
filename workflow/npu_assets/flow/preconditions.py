"""Rules name these functions as preconditions, which hold before any job starts."""

from pathlib import Path

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.migrations import locate_first_result
from npu_assets.base.seal import hash_files, write_seal
from npu_assets.bundle.ownership import replacing
from npu_assets.flow.keys import Result
from npu_assets.flow.plans.boards import OnnxPlan
from npu_assets.flow.plans.delivered import ExportPlan, PrebuiltPlan
from npu_assets.flow.runner import locate_result, locate_work
from npu_assets.flow.settings import AnyPlan
from npu_assets.hub import preflight
from npu_assets.hub.checksums import read_checksums, record_checksum
from npu_assets.hub.journal import Journal
from npu_assets.hub.request import Asset


def locate_earlier_export(export: Result) -> list[Path]:
    """Return where the first release would have kept an export, or the results of adopted jobs."""
    return [locate_first_result(export.step, export.settings.identify(export.plan))]


def locate_earlier_compiles(compiled: Result) -> list[Path]:
    """Return the earlier models and binaries that may spare a compile that is yet to be made."""
    if Path(compiled.path).exists():
        return []
    plan: OnnxPlan = compiled.plan
    paths = (path for each in plan.earlier_compiles for path in (each.prepared, each.result))
    return [path for path in paths if path]


def _migrate_export(export: Result) -> None:
    """Move the first release's result, or its work towards one, to where the rule has it now."""
    [old], new = locate_earlier_export(export), locate_result(Path(export.path))
    if new.exists():
        return
    if old.exists():
        new.parent.mkdir(parents=True, exist_ok=True)
        write_seal(new, hash_files(old))
        old.rename(new)
    elif locate_work(old).exists() and not locate_work(new).exists():
        new.parent.mkdir(parents=True, exist_ok=True)
        locate_work(old).rename(locate_work(new))


def require_ai_hub(export: Result) -> None:
    """Refuse an unfinished export if the host, the account or the service is not ready for it."""
    plan: ExportPlan = export.plan
    receipt = Path(export.path)
    _migrate_export(export)
    if locate_result(receipt).exists():
        return
    receipt.unlink(missing_ok=True)
    resuming = bool(plan.request and Journal(plan.request.journal).record.jobs)
    problems = preflight.find_problems(plan.variant, plan.tools.sdk, resuming=resuming)
    preflight.refuse(plan.name, problems)


def hold_to_checksum(download: Result) -> None:
    """Discard a download that is not the recorded one, as when a colleague's record arrives."""
    plan: PrebuiltPlan = download.plan
    receipt = Path(download.path)
    folder = locate_result(receipt)
    recorded = read_checksums().get(plan.asset.name)
    present = files.read_json(folder / Asset.RECEIPT)["sha256"] if folder.exists() else None
    if present and not recorded:
        record_checksum(plan.asset.name, present)
    elif not present or present != recorded:
        receipt.unlink(missing_ok=True)
        files.discard(folder)


def require_device(check: Result) -> None:
    """Refuse a device that is not ready, unless it has already passed this very bundle."""
    if Path(check.path).exists():
        return
    from npu_assets.devices.check import reach  # most builds have no device

    plan: AnyPlan = check.plan
    device = plan.device
    assert device
    result = reach(
        device.name, device.connection, plan.chip, device.sdk, plan.packages, shared=plan.shared
    )
    if faults := [found.detail for found in result.checks if found.status == "failed"]:
        with replacing(Path(f"reports/{plan.name}/devices/{device.name}.json")) as draft:
            result.write(draft)
        raise BuildError(f"The device {device.name} is not ready. {' '.join(faults)}")
