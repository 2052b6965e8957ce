"""Samples are pinned together with the pictures and recordings that they name."""

from contextlib import suppress
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.config.entry import Entry
from npu_assets.config.model_files import sample_files
from npu_assets.config.settings import Variant
from npu_assets.flow.pinned import Pinned
from npu_assets.flow.pins import Pinboard


def _list_attachments(path: Path) -> list[Path]:
    """A fault in the file is left to the step that reads it, which words it with its line."""
    from npu_assets.text.attachments import list_attachments  # slow to import, and seldom needed

    with suppress(BuildError):
        return [attachment for attachment in list_attachments(path) if attachment.is_file()]
    return []


def pin_samples(
    variant: Variant[Entry], pins: Pinboard, setting: str, path: Path | None
) -> Pinned | None:
    """Hash a folder of samples, or a file of chats or tasks with all that it refers to."""
    if not path:
        return None
    if path.is_dir():
        return pins.pin(variant.entry_name, setting, path, sample_files(path))
    return pins.pin(variant.entry_name, setting, path, attachments=_list_attachments(path))
