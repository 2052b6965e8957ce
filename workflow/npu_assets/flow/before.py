"""What is done or found out for a rule before any job starts. Dry runs skip all of it."""

from pathlib import Path

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.bundle.ownership import replacing
from npu_assets.flow.keys import Result
from npu_assets.flow.quick_checks import check_quickly
from npu_assets.flow.runner import result_of
from npu_assets.hub import preflight
from npu_assets.hub.checksums import hold, read_checksums
from npu_assets.hub.journal import Journal
from npu_assets.hub.request import Asset

_CHECKED: set[str] = set()


def check_inputs(costly: Result) -> None:
    """Nothing large is fetched for an entry that a few seconds would show to be faulty."""
    if not costly.outputs() and costly.recipe.variant.name not in _CHECKED:
        check_quickly(costly.recipe)
        _CHECKED.add(costly.recipe.variant.name)


def check_before_weights(fetch: Result) -> None:
    if fetch.recipe.weights:
        check_inputs(fetch)


def check_before_packages(environment: Result) -> None:
    """An export or a download looks for itself, and once finished needs no packages."""
    if not environment.recipe.source.startswith("hub_"):
        check_inputs(environment)


def read_evaluation_text(check: Result) -> None:
    """The check itself comes only after quantising."""
    if check.recipe.validation.text:
        check_inputs(check)


def require_ai_hub(export: Result) -> None:
    recipe, receipt = export.recipe, Path(export.path)
    if not result_of(receipt).exists():
        receipt.unlink(missing_ok=True)
        resuming = not recipe.hub_jobs and bool(Journal(recipe.request.journal).record.jobs)
        problems = preflight.problems(recipe.variant, recipe.sdk, resuming=resuming)
        preflight.refuse(recipe.name, problems)
        check_inputs(export)


def hold_to_checksum(download: Result) -> None:
    """The record can change without the download, as when a colleague's arrives by git."""
    name, receipt = download.recipe.asset.name, Path(download.path)
    folder, recorded = result_of(receipt), read_checksums().get(name)
    present = folder.exists() and files.read_json(folder / Asset.RECEIPT)["sha256"]
    if present and not recorded:
        hold(name, present)
    elif present != recorded:
        receipt.unlink(missing_ok=True)
        files.discard(folder)
    check_inputs(download)


def require_device(check: Result) -> None:
    """A device that has already passed this very bundle need not be there."""
    if Path(check.path).exists():
        return
    from npu_assets.devices.check import reach  # most builds have no device

    on = check.recipe
    result = reach(on.device, on.connection, on.chip, on.adb_sdk, on.packages, shared=on.shared)
    if faults := [found.detail for found in result.checks if found.status == "failed"]:
        with replacing(Path(f"reports/{on.name}/devices/{on.device}.json")) as draft:
            result.write(draft)
        raise BuildError(f"The device {on.device} is not ready. {' '.join(faults)}")
