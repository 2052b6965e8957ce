"""Speed under Qualcomm's runtime, estimated from its published figures.

A token takes a time for each byte of weights, another for each byte of cache, and a constant. A
prompt window takes one for each weight, another for each score of attention, and a constant.
benchmarks/speed_model.py fits those to each chip.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.bundle.manifest import read_manifest
from npu_assets.models.architecture import read_decoder
from npu_assets.report.shape import Shape

FITS = Path(__file__).with_suffix(".json")
_MARGIN = 1.15  # how far a size may lie beyond those that were measured


def _predict_times(fit: Mapping[str, Any], terms: Sequence[float]) -> list[float]:
    """Return the estimate and then the ends of its range, in milliseconds."""
    time = sum(rate * term for rate, term in zip(fit["ms"], (*terms, 1), strict=True))
    return [time * ratio for ratio in (1, *fit["ratios"])]


def estimate_speed(shape: Shape, chip: str, contexts: Iterable[int]) -> list[dict[str, Any]]:
    """Estimate the speed at each context. A chip, size or context with no figures gets no row."""
    fit = files.read_json(FITS)["chips"].get(chip)
    billions = (shape.layer_weights + shape.head_weights) / 1e9
    weights = (shape.layer_bytes + shape.head_bytes) / 1e9
    if not (fit and fit["billions"][0] / _MARGIN <= billions <= fit["billions"][1] * _MARGIN):
        return []
    if weights > fit["most_gb"] * _MARGIN:
        return []
    rows, heads = [], shape.decoder.attention_layers * shape.decoder.heads
    for context in (n for n in contexts if fit["contexts"][0] <= n <= fit["contexts"][1]):
        state = shape.cache_bytes(context) + 2 * shape.running_state_bytes  # read, and written
        token = _predict_times(fit["token"], (weights, state / 1e9))
        rate, highest, lowest = (round(1000 / ms, 1) for ms in token)
        work = shape.layer_weights / 1e9, heads * context / 1e6
        # A window reads all that a token reads, so it is never faster.
        window = map(max, _predict_times(fit["window"], work), token)
        first, *ends = (round(ms, 1) for ms in window)
        row = {"context": context, "tokens_per_s": rate, "first_window_ms": first}
        rows.append(row | {"tokens_per_s_range": [lowest, highest], "first_window_ms_range": ends})
    return rows


def write_speed(*, checkpoint: Path, bundle: Path, output: Path) -> None:
    """Write a bundle's estimated speed, for its report.

    Binaries from elsewhere may be of an unknown precision or family, and then get none.
    """
    manifest = read_manifest(bundle)
    try:
        is_local = manifest.source["kind"] == "local"
        shape = Shape.of(read_decoder(checkpoint), manifest.settings, is_local=is_local)
    except (BuildError, KeyError):
        rows = []
    else:
        rows = estimate_speed(shape, manifest.chip.name, manifest.model["contexts"])
    files.write_json(output, {"speed": rows})
