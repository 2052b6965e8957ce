"""Whether a checkpoint's weights already hold an adapter, which must be applied only once."""

from pathlib import Path

import numpy as np

from npu_assets.config.model_files import is_index, weight_files
from npu_assets.models.adapter import Adapter
from npu_assets.models.tensors import Stored, canonicalize_name, list_stored_tensors

_TENSORS_COMPARED, _ROWS_COMPARED = 8, 64
_ROUNDING = 2**-7
"""More than the relative error of a copy in bfloat16."""


def _find_tensors(checkpoint: Path) -> dict[str | None, Stored]:
    paths = (path for path in weight_files(checkpoint) if path.is_file() and not is_index(path))
    tensors = (stored for path in paths for stored in list_stored_tensors(path))
    return {canonicalize_name(stored.name): stored for stored in tensors if stored.is_float}


def holds_adapter(checkpoint: Path, base: Path, adapter: Path) -> bool | None:
    """Tell whether `checkpoint` is `base` with the adapter merged in, or `base` as it was.

    It compares the first rows of a few adapted matrices, and returns `None` if they are neither.
    """
    lora, own, original = Adapter(adapter), _find_tensors(checkpoint), _find_tensors(base)
    names = [name for name in sorted(lora.pieces) if name.startswith("model.layers.")]
    names = (names or sorted(lora.pieces))[:_TENSORS_COMPARED]
    if not names:  # whole tensors take the place of the base's, however often that is done
        return False
    if not all(n in own and n in original and own[n].shape == original[n].shape for n in names):
        return None
    lora.pieces = {name: lora.pieces[name] for name in names}
    lora.check({name: original[name].shape for name in names})
    found, before, after = [], [], []
    for name in names:
        rows = slice(0, min(_ROWS_COMPARED, own[name].shape[0]))
        found.append(own[name].read(rows).ravel())
        before.append(original[name].read(rows).ravel())
        after.append(lora.read_merged(name, original[name].read, rows).ravel())
    weights = np.concatenate(found)
    from_base = np.linalg.norm(weights - np.concatenate(before))
    from_merged = np.linalg.norm(weights - np.concatenate(after))
    if min(from_base, from_merged) > _ROUNDING * np.linalg.norm(weights):
        return None
    return bool(from_merged < from_base)
