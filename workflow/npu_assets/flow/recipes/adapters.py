"""Whether an entry's weights hold its adapter already, so that it counts exactly once."""

from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.config.entry import is_hub_id
from npu_assets.config.local import base_of
from npu_assets.config.model_files import named_base, unknown_merge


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
