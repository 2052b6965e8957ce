"""The collect and model_files steps: what a folder or zip holds, laid out for the later steps."""

import shutil
from pathlib import Path

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.hub.delivery import ESSENTIAL, GENIE_CONFIG, GENIEX_METADATA, open_delivery


def collect(*, source: Path, member: str, output: Path) -> None:
    """Write each context binary as `<stem>.bin`, with Qualcomm's metadata.json if it came too.

    They are copies, so that no damage to a result reaches an export or the user's own files.
    """
    with open_delivery(source / member) as delivery:
        binaries = delivery.find_binaries()
        needed = sum(item.size for item in binaries.values())
        if needed > (free := shutil.disk_usage(output.parent).free):
            raise BuildError(
                f"The binaries take {needed / 1e9:.1f} GB, and the disk has {free / 1e9:.1f} GB"
                " free. Free some space (`npu-assets prune` can), then run again."
            )
        output.mkdir()
        for stem, item in binaries.items():
            delivery.extract(item, output / f"{stem}.bin")
        metadata = delivery.find_beside_binaries(GENIEX_METADATA)
        if metadata and metadata.size <= files.MAX_JSON_BYTES:
            delivery.extract(metadata, output / GENIEX_METADATA)


def _keep_genie_eos(folder: Path) -> None:
    """An export has no generation_config.json; the ids that end a turn are in Genie's config."""
    genie, generation = folder / GENIE_CONFIG, folder / "generation_config.json"
    if genie.exists() and not generation.exists():
        match files.read_json(genie):
            case {"dialog": {"context": {"eos-token": int() | list() as eos}}}:
                files.write_json(generation, {"eos_token_id": eos})
    genie.unlink(missing_ok=True)


def model_files(*, source: Path, member: str, output: Path) -> None:
    """Make a checkpoint folder, without weights, from the files that came with the binaries."""
    with open_delivery(source / member) as delivery:
        found = delivery.find_model_files()
        if missing := [name for name in ESSENTIAL if name not in found]:
            raise BuildError(
                f"The binaries came without {', '.join(missing)}. Set `checkpoint` to the Hugging"
                " Face id or folder of the model that they were made from."
            )
        output.mkdir()
        for name, item in found.items():
            if item.size > files.MAX_JSON_BYTES:
                raise BuildError(
                    f"{item.name} in {delivery.title} is over the limit of"
                    f" {files.MAX_JSON_BYTES >> 20} MiB. Set `checkpoint` to use other files."
                )
            (output / name).parent.mkdir(exist_ok=True)
            delivery.extract(item, output / name)
    _keep_genie_eos(output)
