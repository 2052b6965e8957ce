"""Which weights an entry's adapter is merged into, so that it counts exactly once."""

from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.config.local import base_of
from npu_assets.config.model_files import named_base, unknown_merge


def _find_local_base(adapter: Path) -> Path | None:
    try:
        base = Path(base_of(adapter)[0])
    except BuildError:
        return None
    return base if (base / "config.json").is_file() else None


def find_unmerged_weights(checkpoint: Path, adapter: Path) -> Path:
    """Return `checkpoint`, or the adapter's own base if `checkpoint` holds the adapter already.

    An adapter from another folder is the user's choice for these weights. One that lies beside them
    may be a leftover, so it is refused unless the weights can be compared with its base.
    """
    named, base = named_base(adapter), _find_local_base(adapter)
    if not named or (base and base.samefile(checkpoint)):
        return checkpoint
    is_merged = None
    if base:
        from npu_assets.models.merged import holds_adapter  # slow to import, and seldom needed

        is_merged = holds_adapter(checkpoint, base, adapter)
    if is_merged is None and adapter.samefile(checkpoint):
        raise BuildError(unknown_merge(str(checkpoint), named))
    return base if base and is_merged else checkpoint
