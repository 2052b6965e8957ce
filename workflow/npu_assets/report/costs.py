"""The size of a bundle and the cost of its build, by rates that were fitted to real builds.

benchmarks/estimates.py holds them against the three sizes of SmolLM2.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, get_args

from npu_assets.config.entry import RuntimeName
from npu_assets.config.hub import HubExportEntry, HubPrebuiltEntry
from npu_assets.config.local import LocalEntry
from npu_assets.graphs.split import group_layers
from npu_assets.report.shape import Shape

# A graph's program, in bytes: for each layer, each weight, and each score of attention.
_LAYER_PROGRAM, _WEIGHT_PROGRAM, _SCORE_PROGRAM = 50e3, 0.012, 0.02
_TOKENIZER_BYTES_A_TOKEN, _METADATA_BYTES_A_LAYER = 50, 5000
_EXPORT_SECONDS = 2.5 * 3600  # Qualcomm says 2 to 3 hours
_STRESS_TOKENS = 900
_PROBE_STEPS, _PROBE_SECONDS = 300_000, 0.026
_MOST_USEFUL_CORES = 4


@dataclass(frozen=True)
class BundleSizes:
    """A bundle's sizes follow from the model's shape, and from the graphs to compile."""

    shape: Shape
    contexts: Sequence[int]
    window: int
    shared: bool

    @property
    def weight_bytes(self) -> float:
        """The size of one copy of the layers, the head and the 8-bit embedding."""
        return self.shape.layer_bytes + self.shape.head_bytes + self.shape.head_weights

    @property
    def binary_bytes(self) -> float:
        """The size of all context binaries: the weights, and each graph's program."""
        shape, graphs = self.shape, 2 * len(self.contexts)
        multiplied = shape.layer_weights + shape.head_weights
        each = _LAYER_PROGRAM * shape.decoder.layers + _WEIGHT_PROGRAM * multiplied
        scores = (
            shape.decoder.attention_layers * shape.decoder.heads * sum(self.contexts) * self.window
        )
        programs = graphs * each + _SCORE_PROGRAM * scores
        return programs + self.weight_bytes * (1 if self.shared else graphs)

    @property
    def bundle_bytes(self) -> float:
        """The size of the binaries with their metadata, the RoPE tables and the tokenizer."""
        decoder = self.shape.decoder
        described = _METADATA_BYTES_A_LAYER * decoder.layers * 2 * len(self.contexts)
        rope = 4 * decoder.head_size * self.contexts[-1]
        return self.binary_bytes + described + rope + _TOKENIZER_BYTES_A_TOKEN * decoder.vocab_size

    @property
    def memory_bytes(self) -> float:
        """The device memory for the binaries and GenAI's two copies of each kind of state."""
        caches = self.shape.cache_bytes(2 * self.contexts[-1] - self.window - 1)
        return self.binary_bytes + caches + 2 * self.shape.running_state_bytes

    @property
    def io_bytes(self) -> float:
        """The state and logits that all graphs declare, which is nearly all of their I/O."""
        caches = 2 * sum(self.shape.cache_bytes(context) for context in self.contexts)
        logits = 2 * self.shape.decoder.vocab_size * (self.window + 1) * len(self.contexts)
        running_state = 4 * self.shape.running_state_bytes * len(self.contexts)
        return caches + running_state + logits


class Sizes(NamedTuple):
    """These are a bundle's sizes, where no formula of `BundleSizes` gives them."""

    bundle_bytes: float
    memory_bytes: float
    io_bytes: float


class Cost(NamedTuple):
    """A build takes this much time, peak memory and disk space on the host."""

    seconds: float
    memory_bytes: float
    disk_bytes: float


@cache
def measure_slowness() -> float:
    """Measure how many times slower this host is than the one that the rates were fitted on."""

    def seconds() -> float:
        start = time.process_time()
        sum(step * step % 7 for step in range(_PROBE_STEPS))
        return time.process_time() - start

    return min(seconds() for _ in range(5)) / _PROBE_SECONDS


def _count_emulated_contexts(sizes: BundleSizes, entry: LocalEntry) -> int:
    """Count the contexts that the emulator runs: the longest in GenAI, and each in Genie."""
    runtimes = entry.runtimes or get_args(RuntimeName)
    by_runtime = {"genai": 1, "genie": len(sizes.contexts)}
    return sum(by_runtime.get(runtime, 0) for runtime in runtimes)


def _estimate_cpu_seconds(sizes: BundleSizes, entry: LocalEntry, largest_part: float) -> float:
    shape, checks = sizes.shape, entry.validation
    layers, millions = shape.decoder.layers, (shape.layer_weights + shape.head_weights) / 1e6
    is_full = checks.depth == "full"
    tokens = entry.calibration_tokens + _STRESS_TOKENS
    quantising = millions * tokens / 4096 * (0.75 if entry.precision == "w4a16" else 0.25)
    compiling = 2 * len(sizes.contexts) * (0.3 * layers + 0.09 * millions)
    seconds = 40 + quantising + compiling
    if checks.twin:
        seconds += millions * (0.5 if is_full else 0.29)
    if checks.emulator:
        passes = _count_emulated_contexts(sizes, entry)
        emulating = millions * passes * 0.35 if is_full else largest_part / 1e6 * 0.5
        if is_full and sizes.shared:  # the emulator needs a second compile, without weight sharing
            emulating += compiling
        seconds += emulating
    return seconds


def estimate_local_build(sizes: BundleSizes, entry: LocalEntry, cores: int) -> Cost:
    """Estimate the cost of quantising, compiling and validating a model on `cores` cores."""
    shape, checks = sizes.shape, entry.validation
    most = max(stop - start for start, stop in group_layers(shape.decoder, entry.layers_per_part))
    part = max(most * shape.decoder.layer_weights, shape.head_weights)
    busy = 1 + 0.7 * (min(cores, _MOST_USEFUL_CORES) - 1)
    seconds = _estimate_cpu_seconds(sizes, entry, part) * measure_slowness() / busy
    compiling = 7e8 + 6 * part * len(sizes.contexts) ** 0.6
    checking = 1e9
    if checks.twin:
        checking += 4 * sizes.weight_bytes
    if checks.emulator and checks.depth == "full":  # both at once, with every weight twice
        checking = max(
            checking, 6e8 + 2.2 * sizes.weight_bytes * _count_emulated_contexts(sizes, entry)
        )
    tables = 1 if shape.decoder.tied_embeddings else 2
    checkpoint = 2 * (shape.layer_weights + tables * shape.head_weights)
    codes = shape.layer_weights + 2 * shape.head_weights
    copies = len(sizes.contexts)
    if checks.twin:
        copies += 1
    if checks.emulator and checks.depth == "full" and sizes.shared:
        copies += 2 * len(sizes.contexts)
    disk = checkpoint + codes + 1.1 * copies * sizes.weight_bytes + 2 * sizes.bundle_bytes
    return Cost(seconds, max(compiling, checking), disk)


def estimate_hub_build(sizes: BundleSizes, entry: HubExportEntry | HubPrebuiltEntry) -> Cost:
    """Estimate the cost of a build whose binaries come from AI Hub.

    An export's figures are Qualcomm's own. Published binaries are only unpacked and checked.
    """
    known, disk = entry.known, 3 * sizes.bundle_bytes
    if isinstance(entry, HubExportEntry) and not entry.hub_jobs:
        floats = 4 * (sizes.shape.layer_weights + 2 * sizes.shape.head_weights)
        memory = known.memory_gb * 1e9 if known and known.memory_gb else 6 * floats
        disk += (known.cache_gb + known.scratch_gb) * 1e9 if known else 4 * floats
        return Cost(_EXPORT_SECONDS, memory, disk)
    return Cost((30 + sizes.bundle_bytes / 5e7) * measure_slowness(), 1e9, disk)
