"""What a Whisper's build would give and take, and the speed that Qualcomm publishes for its size.

benchmarks/speech_speeds.py collects those speeds. The other rates are from tiny and small.
"""

from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.config.chips import Chip
from npu_assets.config.local import LocalEntry
from npu_assets.report.costs import Cost, Sizes, measure_slowness
from npu_assets.speech.whisper import ENCODER_ROWS, WhisperShape, read_shape

SPEEDS = Path(__file__).with_name("speech_speeds.json")

_PROGRAM_BYTES_A_HEAD, _TOKENIZER_BYTES = 150e3, 3e6
_PART_WEIGHTS = 200e6
# Seconds for each million weights of the encoder, and of the decoder.
_FLOAT_RATE, _CALIBRATION_RATE, _EMULATOR_RATE = 0.12, 2.5, 10
_COMPILING_RATE, _DECODER_RATE = 1.0, 0.4
_FLOAT_PASSES = 10  # the float model and the twin on four recordings, and the two recordings


def name_size(width: int, encoder_layers: int, decoder_layers: int, precision: str) -> str:
    """Return the key of a model in the table, whose rows give both graphs' milliseconds."""
    return f"{width} wide, {encoder_layers} + {decoder_layers} layers, {precision}"


def look_up_speed(shape: WhisperShape, chip: Chip, precision: str) -> list[dict[str, Any]]:
    """Return one row, or none if Qualcomm publishes nothing for this size, precision and chip."""
    size = name_size(shape.width, shape.encoder_layers, shape.decoder_layers, precision)
    if not (times := files.read_json(SPEEDS).get(size, {}).get(chip.name)):
        return []
    encoder_ms, token_ms = map(float, times.split())
    return [{"encoder_ms": encoder_ms, "tokens_per_s": round(1000 / token_ms, 1)}]


def write_speed(*, checkpoint: Path, chip: Chip, precision: str, output: Path) -> None:
    """Write the published speed of a model of the checkpoint's size, for its report."""
    files.write_json(output, {"speed": look_up_speed(read_shape(checkpoint), chip, precision)})


def _count_weights(shape: WhisperShape) -> tuple[int, int]:
    """Count the weights in the encoder's graphs, and in the decoder's."""
    around = 3 * shape.mels + ENCODER_ROWS + (3 + 2 * shape.decoder_layers) * shape.width
    encoder = shape.encoder_layers * shape.encoder_layer_weights + around * shape.width
    return (
        encoder,
        shape.decoder_layers * shape.decoder_layer_weights + shape.vocab_size * shape.width,
    )


def estimate_sizes(shape: WhisperShape, precision: str) -> Sizes:
    """Estimate the bundle, the device memory and the I/O buffers."""
    value_bytes = 2 if precision == "fp16" else 1
    programs = _PROGRAM_BYTES_A_HEAD * shape.encoder_layers * shape.encoder_heads
    binaries = value_bytes * sum(_count_weights(shape)) + programs
    slot = 2 * value_bytes * shape.decoder_layers * shape.width
    return Sizes(
        bundle_bytes=binaries + 2 * shape.vocab_size * shape.width + _TOKENIZER_BYTES,
        memory_bytes=binaries + slot * (ENCODER_ROWS + shape.slots),
        io_bytes=slot * (2 * ENCODER_ROWS + shape.slots) + 4 * ENCODER_ROWS * shape.width,
    )


def estimate_build(shape: WhisperShape, precision: str, entry: LocalEntry, cores: int) -> Cost:
    """Estimate the cost of building and validating a Whisper on the built-in recordings."""
    encoder, decoder = _count_weights(shape)
    rate = _FLOAT_PASSES * _FLOAT_RATE + _COMPILING_RATE
    if precision != "fp16":
        rate += _CALIBRATION_RATE
    seconds = (30 + (rate * encoder + _DECODER_RATE * decoder) / 1e6) / min(cores, 1.5)
    if entry.validation.emulator:
        first, whole = (_EMULATOR_RATE * n / 1e6 for n in (shape.encoder_layer_weights, encoder))
        seconds += whole if whole <= 60 * entry.validation.emulator_minutes else first
    weights = encoder + decoder
    memory = 1e9 + max(6 * weights, 12 * min(weights, _PART_WEIGHTS))
    disk = 4 * weights + 4 * estimate_sizes(shape, precision).bundle_bytes
    return Cost(seconds * measure_slowness(), memory, disk)
