"""An encoder's sizes and build cost follow from its config.json and the size of its weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from npu_assets.base import files
from npu_assets.config.chips import Chip
from npu_assets.config.local import LocalEntry
from npu_assets.encoders.sentence_modules import TRANSFORMER_FILE
from npu_assets.encoders.tasks import DETECTOR_SIZE, EMULATED_SAMPLES, MAX_DEFAULT_LENGTH, TASKS
from npu_assets.report.costs import Cost, measure_slowness

_STORED_BYTES = {"float16": 2, "bfloat16": 2}
_USUAL_PICTURE_SIDE = 224
_PIXELS_FOR_EACH_USE = 320  # a ResNet uses each weight about once for so many pixels
_ROUNDING_BYTES = 0.27  # in ranges.json, for each weight
# CPU seconds on the host of `measure_slowness`: for any build, for each million weights, and for
# each billion multiplications of one sample, on the CPU and on the emulator.
_FIXED_SECONDS, _SECONDS_PER_WEIGHTS, _CPU_SECONDS, _EMULATOR_SECONDS = 38, 0.5, 9, 4
_FIXED_MEMORY, _MEMORY_PER_WEIGHT = 800e6, 20


class EncoderSizes(NamedTuple):
    """These are the sizes of an encoder's bundle, and of what it takes on a device."""

    bundle_bytes: float
    memory_bytes: float
    io_bytes: float


def find_default_length(folder: Path, config: Mapping[str, Any], task: str) -> int:
    """Return the length that a text encoder gets by default, unless its tokenizer sets less."""
    limits = [MAX_DEFAULT_LENGTH, config.get("max_position_embeddings")]
    if task == "embedding" and (folder / TRANSFORMER_FILE).is_file():
        limits.append(files.read_json(folder / TRANSFORMER_FILE).get("max_seq_length"))
    return min(limit for limit in limits if isinstance(limit, int) and limit > 0)


def _count_uses(
    entry: LocalEntry, config: Mapping[str, Any], task: str, default_length: int
) -> tuple[list[float], int]:
    """Return how often each graph uses a weight, and the bytes of their inputs and outputs."""
    if not TASKS[task].takes_pictures:
        is_given = "context_length" in entry.model_fields_set
        lengths = entry.context_length if is_given else (default_length,)
        width = config.get("hidden_size", config.get("dim", 0)) if task == "embedding" else 0
        return list(lengths), 4 * sum(lengths) * (3 + width)
    usual = DETECTOR_SIZE if task == "object-detection" else (_USUAL_PICTURE_SIDE,) * 2
    height, width = entry.image_size or usual
    patch = config.get("patch_size")
    is_transformer = isinstance(patch, int) and "depths" not in config
    pixels_for_each_use = config["patch_size"] ** 2 if is_transformer else _PIXELS_FOR_EACH_USE
    return [height * width / pixels_for_each_use], 4 * 3 * height * width


def estimate_encoder(
    entry: LocalEntry,
    chip: Chip,
    config: Mapping[str, Any],
    task: str,
    checkpoint_bytes: int,
    default_length: int,
) -> tuple[EncoderSizes, Cost]:
    """Estimate the bundle and its build. The steps follow one another, so cores hardly matter."""
    stored_type = str(config.get("dtype") or config.get("torch_dtype"))
    weights = checkpoint_bytes / _STORED_BYTES.get(stored_type, 4)
    tables = config.get("vocab_size", 0) * config.get("hidden_size", config.get("dim", 0))
    matrices = max(weights - tables, 0)
    uses, io_bytes = _count_uses(entry, config, task, default_length)
    if entry.precision == "fp16":
        binary, portable, cpu_seconds = 2 * weights, 4 * weights, 0
    else:
        binary = matrices + tables * (2 if entry.precision == "w8a16" else 1)
        portable, cpu_seconds = binary + _ROUNDING_BYTES * matrices, _CPU_SECONDS
    binaries = binary * (1 if entry.shares_weights(chip) else len(uses))
    sizes = EncoderSizes(binaries + portable, binaries, io_bytes)
    emulated = (entry.validation.samples or EMULATED_SAMPLES) * uses[-1] + sum(uses[:-1])
    emulator_seconds = _EMULATOR_SECONDS * emulated if entry.validation.emulator else 0
    seconds = _FIXED_SECONDS + _SECONDS_PER_WEIGHTS * len(uses) * weights / 1e6
    seconds += matrices / 1e9 * (cpu_seconds * uses[-1] + emulator_seconds)
    memory = _FIXED_MEMORY + _MEMORY_PER_WEIGHT * weights
    disk = checkpoint_bytes + 4 * weights + 4 * sizes.bundle_bytes
    return sizes, Cost(seconds * measure_slowness(), memory, disk)
