"""What a vision tower adds to its decoder's estimate. The rates are from SmolVLM-256M.

benchmarks/tower_speeds.py collects the speeds that Qualcomm publishes.
"""

from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.config.chips import Chip
from npu_assets.config.local import LocalEntry
from npu_assets.report.costs import BundleSizes, Cost, Sizes, measure_slowness
from npu_assets.vision.towers.tower import TowerShape

SPEEDS = Path(__file__).with_name("tower_speeds.json")

_PROGRAM_BYTES_A_HEAD = 100e3
# Seconds for each million weights and thousand patches: to build, for one pass, and to emulate.
_BUILD_RATE, _PASS_RATE, _EMULATOR_RATE = 1.5, 0.06, 6.7
_CALIBRATION_PICTURES, _CHECKING_PASSES = 6, 14


def name_size(width: int, patch_size: int) -> str:
    """Return the key of a tower in the table."""
    return f"{width} wide, patches of {patch_size}"


def look_up_tower_speed(tower: TowerShape, chip: Chip) -> list[dict[str, Any]]:
    """Return one row, or none if Qualcomm publishes nothing for this tower on this chip."""
    found = files.read_json(SPEEDS).get(name_size(tower.width, tower.patch_size))
    if tower.tile_size or not found or chip.name not in found["milliseconds"]:
        return []  # it has figures only for Qwen's towers, which have no tiles
    return [{"tower_ms": found["milliseconds"][chip.name], "tower_tokens": found["tokens"]}]


def add_tower(
    sizes: BundleSizes, build: Cost, tower: TowerShape, entry: LocalEntry
) -> tuple[Sizes, Cost]:
    """Return the whole model's sizes and cost. Its embedding table has 16 bits, and not 8."""
    joined = tower.width * tower.merge**2
    merger = joined * (tower.output_width + (0 if tower.tile_size else joined))
    weights = tower.layers * tower.layer_weights + (1 + len(tower.deepstack_layers)) * merger
    added = weights + _PROGRAM_BYTES_A_HEAD * tower.layers * tower.heads
    copies = 1 if sizes.shared else 2 * len(sizes.contexts)
    added += (2 - copies) * sizes.shape.head_weights
    work = weights / 1e6 * tower.patches / 1e3
    tiles = entry.image_tiles + 1 if tower.tile_size and entry.image_tiles >= 4 else 1
    seconds = work * (_BUILD_RATE + _PASS_RATE * tiles * (_CALIBRATION_PICTURES + _CHECKING_PASSES))
    if entry.validation.emulator:
        seconds += min(work * _EMULATOR_RATE, 60 * entry.validation.emulator_minutes)
    streams = 4 * tower.patches * tower.width
    return (
        Sizes(sizes.bundle_bytes + added, sizes.memory_bytes + added, sizes.io_bytes + streams),
        Cost(
            build.seconds + seconds * measure_slowness(),
            build.memory_bytes,
            build.disk_bytes + 6 * weights,
        ),
    )
