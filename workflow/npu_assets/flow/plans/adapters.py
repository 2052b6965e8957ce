"""An entry's adapter must be merged into the weights exactly once."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.config.entry import is_hub_id
from npu_assets.config.local import LocalEntry, base_of
from npu_assets.config.model_files import (
    ADAPTER,
    ADAPTER_CONFIG,
    SETTINGS,
    find_saved_model,
    matching,
    named_base,
    unknown_merge,
    weight_files,
)
from npu_assets.config.settings import Variant
from npu_assets.flow.pinned import Pinned
from npu_assets.flow.pins import Pinboard
from npu_assets.flow.plans.origin import Origin, Remote, locate_checkpoint, make_entry_error

_QUANTIZED_ENDINGS = ("-bnb-4bit", "-bnb-8bit")


class AdaptedModel(NamedTuple):
    """This pairs a checkpoint with the folder or repository of an adapter that it does not hold."""

    origin: Origin
    adapter: Pinned | None = None
    adapter_origin: Origin | None = None


def _find_base(adapter: Path) -> Path | None:
    """Find the adapter's base on this machine: in a folder, or in Hugging Face's cache."""
    try:
        named, revision = base_of(adapter)
    except BuildError:
        return None
    if not is_hub_id(named):
        return Path(named)
    from npu_assets.fetch import huggingface  # slow to import, and seldom needed

    return huggingface.find_cached(named, revision)


def is_already_merged(checkpoint: Path, adapter: Path) -> bool:
    """Tell whether `checkpoint` is the adapter's own base with the adapter merged in.

    An adapter from another folder is the user's choice for these weights. One that lies beside them
    may be a leftover, so it is refused unless the weights can be compared with its base.
    """
    named, base = named_base(adapter), _find_base(adapter)
    if not named or (base and base.samefile(checkpoint)):
        return False
    is_merged = None
    if base:
        from npu_assets.models.merged import holds_adapter  # slow to import, and seldom needed

        is_merged = holds_adapter(checkpoint, base, adapter)
    if is_merged is None and adapter.samefile(checkpoint):
        raise BuildError(unknown_merge(str(checkpoint), named))
    return bool(is_merged)


def _holds_adapter_config(folder: Path) -> bool:
    return folder.is_dir() and (folder / ADAPTER_CONFIG).is_file()


def _refuse_quantized_base(adapter: Path, base: str) -> None:
    """A QLoRA names the 4-bit copy that it was trained on, and fits the float model as well."""
    config = Path(base, "config.json")
    is_quantized = config.is_file() and files.read_json(config).get("quantization_config")
    if is_quantized or (is_hub_id(base) and base.lower().endswith(_QUANTIZED_ENDINGS)):
        raise BuildError(
            f"{adapter} is an adapter whose base model, {base}, is quantised. Name {adapter} as"
            " `adapter`, and the float model that its base was made from as `checkpoint`."
        )


def _separate_base_and_adapter(entry: LocalEntry) -> tuple[str, str | None, str | None]:
    """Return the base checkpoint, its revision, and the adapter unless that lies in the base."""
    checkpoint = find_saved_model(entry.checkpoint)
    folder, adapter = (
        Path(checkpoint),
        entry.first_adapter and find_saved_model(entry.first_adapter),
    )
    if _holds_adapter_config(folder):
        if adapter and Path(adapter).resolve() != folder.resolve():
            raise BuildError(f"{folder} has an adapter of its own. Remove that, or `adapter`.")
        if not weight_files(folder)[0].exists():
            base, revision = base_of(folder)
            _refuse_quantized_base(folder, base)
            return base, entry.revision or revision, checkpoint
        adapter = None
    adapter_folder = Path(adapter or checkpoint)
    are_both_folders = folder.is_dir() and _holds_adapter_config(adapter_folder)
    if are_both_folders and is_already_merged(folder, adapter_folder):
        base, revision = base_of(adapter_folder)
        return base, entry.revision or revision, str(adapter_folder)
    if entry.adapters[1:] and not adapter:
        raise BuildError(
            f"{folder} has both weights and the first adapter. For a list of adapters, move"
            f" {ADAPTER_CONFIG} and the adapter's weights to a folder of their own, and list that."
        )
    return checkpoint, entry.revision, adapter


def locate_model(
    variant: Variant[LocalEntry], pins: Pinboard, further_files: tuple[str, ...] = ()
) -> AdaptedModel:
    """Find the weights and the adapter of a local entry, and hash those that are folders.

    `further_files` are patterns of what the task reads beyond a language model's files.
    """
    entry = variant.entry
    try:
        checkpoint, revision, adapter = _separate_base_and_adapter(entry)
    except BuildError as error:
        raise make_entry_error(variant, error) from None
    origin = locate_checkpoint(
        variant, pins, checkpoint, revision, weights=True, further_files=further_files
    )
    if adapter and is_hub_id(adapter):
        remote = Remote(
            adapter, entry.adapter_revisions[0], adapter=True, further_files=further_files or None
        )
        origin = replace(origin, facts={**origin.facts, "adapter": adapter})
        return AdaptedModel(origin, adapter_origin=Origin(adapter.partition("/")[2], remote=remote))
    if not (adapter or _holds_adapter_config(Path(checkpoint))):
        return AdaptedModel(origin)
    folder = Path(adapter or checkpoint)
    if not _holds_adapter_config(folder):
        raise make_entry_error(variant, f"{folder} has no {ADAPTER_CONFIG}. Correct `adapter`.")
    patterns = (*ADAPTER, *SETTINGS, *further_files) if adapter else ADAPTER
    pinned = pins.pin(variant.entry_name, "adapter", folder, matching(folder, patterns), patterns)
    facts = {**origin.facts, "adapter": folder.absolute().name, "adapter_sha256": pinned.sha256}
    return AdaptedModel(replace(origin, facts=facts), adapter=pinned if adapter else None)


def locate_later_adapters(variant: Variant[LocalEntry], pins: Pinboard) -> tuple[Origin, ...]:
    """Find all of an entry's adapters but the first, and hash those that are folders."""
    entry, found = variant.entry, []
    checkpoint = Path(find_saved_model(entry.checkpoint))
    distinct = {Path(find_saved_model(named)).resolve() for named in entry.adapters}
    if len(distinct) < len(entry.adapters):
        raise make_entry_error(variant, "An adapter would be merged twice. List each once.")
    for number, named in enumerate(entry.adapters[1:], 2):
        setting, folder = f"adapter_{number}", Path(find_saved_model(named))
        if is_hub_id(named):
            remote = Remote(named, entry.adapter_revisions[number - 1], adapter=True)
            found.append(Origin(named.partition("/")[2], {setting: named}, remote))
            continue
        if not _holds_adapter_config(folder):
            raise make_entry_error(variant, f"{folder} has no {ADAPTER_CONFIG}. Correct `adapter`.")
        if checkpoint.is_dir() and is_already_merged(checkpoint, folder):
            fault = f"The weights of {checkpoint} hold {folder} already. Take it out of `adapter`."
            raise make_entry_error(variant, fault)
        patterns, name = (*ADAPTER, *SETTINGS), folder.absolute().name
        pinned = pins.pin(variant.entry_name, setting, folder, matching(folder, patterns), patterns)
        facts = {setting: name, f"{setting}_sha256": pinned.sha256}
        found.append(Origin(name, facts, folder=pinned))
    return tuple(found)
