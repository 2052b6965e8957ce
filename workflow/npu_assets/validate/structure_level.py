"""The structure level checks all that can be known of a bundle without running it."""

from collections.abc import Callable, Iterable
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.boards.structure import check_litert_bundle, check_onnx_bundle
from npu_assets.bundle.archive import open_bundle
from npu_assets.bundle.manifest import Manifest, find_file_faults, read_manifest
from npu_assets.bundle.results import Check, judge, skip, write_checks
from npu_assets.bundle.signing import verify_signature
from npu_assets.runtimes.structure import check_llm_structure
from npu_assets.speech.structure import check_speech_structure

_BY_KIND: dict[str, Callable[[Path, Manifest, int | None, Path | None], Iterable[Check]]] = {
    "llm": check_llm_structure,
    "speech": check_speech_structure,
    "onnx": check_onnx_bundle,
    "litert": check_litert_bundle,
}


def run_structure_checks(
    bundle: Path, max_memory_mb: int | None = None, sdk: Path | None = None
) -> list[Check]:
    """Check a bundle's hashes and then, if they match, the contents that its kind has."""
    manifest = read_manifest(bundle)
    if manifest.kind not in _BY_KIND:
        raise BuildError(f"{bundle} is of the unknown kind '{manifest.kind}'. Upgrade npu-assets.")
    faults = find_file_faults(bundle, manifest)
    checks = [judge("files", "structure", faults, f"{len(manifest.files)} hashes match.")]
    if faults:
        return [*checks, skip("contents", "structure", "The files are not the manifest's.")]
    try:
        for check in _BY_KIND[manifest.kind](bundle, manifest, max_memory_mb, sdk):
            checks.append(check)
    except BuildError as error:
        checks.append(judge("contents", "structure", [str(error)], ""))
    return checks


def verify_bundle(
    path: Path,
    sdk: Path | None,
    show: Callable[[str], object] = str,
    public_key: Path | None = None,
) -> list[Check]:
    """Check a bundle's folder or archive, `show` the results, and raise if any check fails.

    With `public_key`, an archive is not even opened unless that key has signed it.
    """
    checks = []
    if public_key:
        verify_signature(path, public_key)
        checks.append(judge("signature", "structure", [], f"The key of {public_key} signed it."))
    with open_bundle(path) as folder:
        checks += run_structure_checks(folder, sdk=sdk)
    show("\n".join(f"{check.status:8}{check.name}: {check.detail}" for check in checks))
    if failed := [check.detail for check in checks if check.status == "failed"]:
        raise BuildError(f"{path} is not sound. {' '.join(failed)}")
    return checks


def check_structure(
    *, bundle: Path, max_memory_mb: int | None, sdk: Path | None, output: Path
) -> None:
    """Write the structure level's checks of a bundle."""
    write_checks(output, run_structure_checks(bundle, max_memory_mb, sdk))
