"""The quantize step: a checkpoint and calibration tokens in, integer weights and ranges out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.isolation import isolated
from npu_assets.base.progress import say, track
from npu_assets.llm.divergence import kl_divergence
from npu_assets.models.architecture import Decoder
from npu_assets.models.blocks.layer import make_blocks
from npu_assets.models.functions import rms_norm
from npu_assets.models.image_rows import CASES, ImageRows
from npu_assets.models.reference import make_rope_tables
from npu_assets.models.tensors import EMBEDDING, Floats
from npu_assets.models.weights import Weights
from npu_assets.quantize.arithmetic import Workers, pin_kernels
from npu_assets.quantize.bit_allocation import Sensitivity, allocate_bits
from npu_assets.quantize.calibration import (
    ActivationStore,
    DeepStackStore,
    LayerCalibration,
    fit_gptq,
)
from npu_assets.quantize.numpy_ops import NumpyOps
from npu_assets.quantize.quantized import QuantizedLayer, QuantizedMatrix
from npu_assets.quantize.ranges import add_headroom
from npu_assets.quantize.rotation import read_rotated_head, rotate, rotate_layer
from npu_assets.quantize.rounding import round_to_int8
from npu_assets.quantize.sensitivity import measure_sensitivity
from npu_assets.quantize.sink import Sink
from npu_assets.quantize.widths import Width, choose_head_width

# Nearest rounding needs the noisy stream only to report its error.
_REPORTED_SEQUENCES = 1
_SENSITIVITY_TOKENS = 128
_LOGIT_ROWS, _LOGIT_HEADROOM = 512, 3
_IMAGE_HEADROOM = 2


@dataclass(frozen=True)
class _Job:
    checkpoint: Path
    sequences: list[list[int]]
    precision: str
    context_length: int
    bits: float | None
    head_bits: int
    folder: Path
    threads: int
    image_files: dict[int, Path]
    """The `ImageRows` of the sequences that have pictures. M-RoPE takes them as text here."""


def _summarize_layer(
    index: int, quantized: QuantizedLayer, sqnr: float, decoder: Decoder
) -> dict[str, object]:
    size = sum(matrix.stored_bits for matrix in quantized.matrices.values())
    return {
        "layer": index,
        "sqnr_db": round(sqnr, 2),
        "bits_per_weight": round(size / decoder.specs[index].weights, 4),
        "bits": {name: matrix.bits for name, matrix in quantized.matrices.items()},
        "groups": quantized.groups,
    }


def _load_rotated(path: Path) -> ImageRows:
    images = ImageRows.load(path)
    rows = images.rows
    return replace(images, rows=rotate(rows.reshape(-1, rows.shape[2])).reshape(rows.shape))


class _Run:
    """Each stage ends by renaming its folder into place, which is all that resuming needs."""

    def __init__(self, job: _Job) -> None:
        self.job, self.workers = job, Workers(job.threads)
        self.weights = Weights(job.checkpoint)
        self.decoder = self.weights.decoder
        self.count = len(job.sequences)
        self.images = {i: _load_rotated(path) for i, path in job.image_files.items()}
        self.noisy_count = self.count if job.precision == "w4a16" else _REPORTED_SEQUENCES

    def _open_store(self, layer: int, name: str) -> ActivationStore:
        folder = self.job.folder / f"streams_{layer}" / name
        folder.mkdir(parents=True, exist_ok=True)
        return ActivationStore(folder)

    def forget(self, layer: int) -> None:
        """Remove the activations of a finished layer, and any that a stopped run left before it."""
        for finished in range(layer + 1):
            files.remove(self.job.folder / f"streams_{finished}")

    def _round_by_rows(self, part: Callable[[slice], QuantizedMatrix]) -> QuantizedMatrix:
        """A matrix with a row for each token, made a few rows at a time."""
        return QuantizedMatrix.stack(self.workers.map(part, self.weights.vocabulary_chunks()))

    def _load_layer(self, index: int) -> NumpyOps:
        spec = self.decoder.specs[index]
        layer = rotate_layer(self.weights.read_layer(index), self.decoder, spec)
        return NumpyOps(self.decoder, spec, layer, *make_rope_tables(spec, self.job.context_length))

    def quantize_embedding(self, folder: Path) -> None:
        def part(rows: slice) -> QuantizedMatrix:
            floats = self.weights.read(EMBEDDING, rows) * self.decoder.embedding_scale
            return round_to_int8(rotate(floats))

        table, streams = self._round_by_rows(part), self._open_store(0, "entering")
        peaks = (_IMAGE_HEADROOM * float(np.abs(each.rows).max()) for each in self.images.values())
        ranges = {"embedded": add_headroom(max([127 * float(table.scales.max()), *peaks]), 1)}
        QuantizedLayer({"embedding": table}, activation_ranges=ranges).save(
            folder / "embedding.safetensors"
        )

        def enter(i: int) -> None:
            ids, images = self.job.sequences[i], self.images.get(i)
            exact = rotate(self.weights.embed(ids))  # this refuses ids outside the vocabulary
            noisy = table.codes[ids] * table.scales[ids, None]
            for name, rows in (("exact", exact), ("noisy", noisy)):
                streams.write(name, i, images.embed(rows) if images else rows)

        self.workers.map(enter, range(self.count))

    def find_sensitivity(self) -> Sensitivity | None:
        """Only 4-bit models have bits to allocate, and a resumed run has measured already."""
        if self.job.precision != "w4a16":
            return None
        path = self.job.folder / "sensitivity.json"
        if not path.exists():
            texts = [ids for i, ids in enumerate(self.job.sequences) if i not in self.images]
            # These are a full run and the first sequence, which is a chat if there is one.
            chosen = max(texts[1:], key=len, default=texts[0]), texts[0]
            states = [rotate(self.weights.embed(ids[:_SENSITIVITY_TOKENS])) for ids in chosen]
            sensitivity = measure_sensitivity(
                self.decoder, self._load_layer, states, self._measure_divergences, self.workers
            )
            files.write_json(path, {"sensitivity": sensitivity})
        stored: Sensitivity = files.read_json(path)["sensitivity"]
        return stored

    def _choose_widths(self, index: int, sensitivity: Sensitivity) -> dict[str, Width]:
        summaries = (self.job.folder / str(layer) / "summary.json" for layer in range(index))
        spent = [files.read_json(path)["bits_per_weight"] for path in summaries]
        return allocate_bits(sensitivity, self.decoder, self.job.bits, spent)[0]

    def _measure_divergences(self, exact: Floats, noisy: Sequence[Floats]) -> list[float]:
        """Compare final streams through the float head, on every other token to bound memory."""
        normed = rms_norm(np.stack([x[::-2] for x in (exact, *noisy)]), self.decoder.epsilon)
        logits = np.empty((*normed.shape[:2], self.decoder.vocab_size), np.float32)

        def project(rows: slice) -> None:
            logits[..., rows] = normed @ read_rotated_head(self.weights, rows).T

        self.workers.map(project, self.weights.vocabulary_chunks())
        return [float(kl_divergence(logits[0], other).mean()) for other in logits[1:]]

    def _prepare_calibration(self, index: int) -> LayerCalibration:
        return LayerCalibration(
            blocks=make_blocks(self.decoder, index),
            exact=self._load_layer(index),
            before=DeepStackStore(self._open_store(index, "entering").folder, index, self.images),
            after=self._open_store(index + 1, "entering"),
            between=self._open_store(index, "within"),
            sequences=self.count,
            noisy_sequences=self.noisy_count,
            workers=self.workers,
        )

    def observe_layers(self, first: int) -> Iterator[LayerCalibration]:
        """Yield each layer ready to quantise, with the next one started. Two are in memory."""
        ahead = map(self._prepare_calibration, range(first, self.decoder.layers))
        if current := next(ahead, None):
            current.start()
        while current:
            following = next(ahead, None)
            current.observe()
            if following:
                following.start()
            yield current
            current = following

    def _choose_sink(self, index: int, calibration: LayerCalibration) -> Sink | None:
        """Once a layer has compressed a sink, all later ones keep to that."""
        if "down" in self.decoder.family.norms:  # no matrix writes to the stream directly
            return None
        if any(index <= layer for layer in self.decoder.deepstack_layers):
            return None  # a picture's rows are yet to be added, and those are not compressed
        previous = self.job.folder / str(index - 1) / f"layer_{index - 1}.safetensors"
        earlier = Sink.of(QuantizedLayer.load(previous).parameters) if index else None
        return earlier or calibration.new_sink

    def quantize_layer(
        self,
        index: int,
        calibration: LayerCalibration,
        sensitivity: Sensitivity | None,
        folder: Path,
    ) -> None:
        widths = self._choose_widths(index, sensitivity) if sensitivity else None
        quantized, sqnr = calibration.quantize(widths, self._choose_sink(index, calibration))
        if not np.isfinite([sqnr, *quantized.activation_ranges.values()]).all():
            raise BuildError(f"Layer {index} overflows in float32. Check the checkpoint's weights.")
        quantized.save(folder / f"layer_{index}.safetensors")
        files.write_json(
            folder / "summary.json", _summarize_layer(index, quantized, sqnr, self.decoder)
        )

    def quantize_head(self, folder: Path) -> None:
        before = self._open_store(self.decoder.layers, "entering")

        def sample(i: int) -> list[Floats]:
            exact = rms_norm(before.read("exact", i), self.decoder.epsilon)
            if self.noisy_count < self.count:
                return [exact]
            noisy = rms_norm(before.read("noisy", i), self.decoder.epsilon)
            return [noisy, exact - noisy]

        def part(rows: slice) -> QuantizedMatrix:
            return gptq.round(gptq.correct_for_inputs(read_rotated_head(self.weights, rows)), width)

        width = choose_head_width(self.decoder.hidden_size, self.job.head_bits)
        gptq = fit_gptq(sample, self.count, self.workers, shrink=self.job.precision == "w4a16")
        head = self._round_by_rows(part)
        logit_range = add_headroom(self._measure_largest_logit(head, before), _LOGIT_HEADROOM)
        ranges = {"norm": self.decoder.hidden_size**0.5, "head": logit_range}
        QuantizedLayer({"head": head}, activation_ranges=ranges).save(folder / "head.safetensors")

    def _measure_largest_logit(self, head: QuantizedMatrix, streams: ActivationStore) -> float:
        """Take a sample of positions, spread evenly over every sequence."""
        each = -(-_LOGIT_ROWS // self.count)
        states = (streams.read("exact", i) for i in range(self.count))
        rows = np.concatenate([x[:: -(-len(x) // each)].copy() for x in states])
        normed = rms_norm(rows, self.decoder.epsilon)

        def measure(chunk: slice) -> float:
            return float(np.abs(normed @ head.rows(chunk).dequantize().T).max())

        return max(self.workers.map(measure, self.weights.vocabulary_chunks()))


def _list_stages(folder: Path, layers: int) -> list[Path]:
    return [folder / name for name in ("embedding", *map(str, range(layers)), "head")]


def _calibrate(job: _Job) -> None:
    run = _Run(job)
    stages = _list_stages(job.folder, run.decoder.layers)
    left = [number for number, stage in enumerate(stages) if not stage.exists()]
    if 1 < len(stages) - len(left) <= run.decoder.layers:
        say(f"  Quantising: resuming at layer {left[0] - 1}")
    sensitivity = run.find_sensitivity()
    layers = run.observe_layers(max(len(stages) - len(left) - 1, 0))
    for number in track(left, "Quantising"):
        index = number - 1
        with files.staged(stages[number]) as draft:
            draft.mkdir()
            if number == 0:
                run.quantize_embedding(draft)
            elif index < run.decoder.layers:
                run.quantize_layer(index, next(layers), sensitivity, draft)
            else:
                run.quantize_head(draft)
        run.forget(index)


def quantize(
    *,
    checkpoint: Path,
    tokens: Path,
    precision: str,
    context_length: int,
    output: Path,
    work: Path,
    bits: float | None = None,
    head_bits: int = 8,
    pictures: Path | None = None,
    threads: int = 1,
) -> None:
    """Write the folder that `quantized.py` describes. `work` lets a killed run resume by layer.

    `pictures` has the further chats of a vision-language model.
    """
    decoder = Weights(checkpoint).decoder
    sequences = [ids[:context_length] for ids in files.read_json(tokens)["sequences"] if ids]
    if max(map(len, sequences), default=0) < 2:
        raise BuildError("The calibration text is empty. Give it a few thousand words.")
    image_files = {}
    if pictures:
        for number, case in enumerate(files.read_json(pictures / CASES)["cases"]):
            image_files[len(sequences)] = pictures / f"{number}.npz"
            sequences.append(case["tokens"] + case["reply"])
    asked = sequences, precision, context_length, bits, head_bits
    folder = work / files.digest(asked)
    job = _Job(checkpoint, *asked, folder, threads, image_files)
    isolated(partial(_calibrate, job), "Quantising", env=pin_kernels())

    output.mkdir()
    files.write_json(output / "config.json", decoder.config)
    stages = _list_stages(folder, decoder.layers)
    for stage in stages:
        for path in stage.glob("*.safetensors"):
            files.link(path, output / path.name)
    summaries = [files.read_json(stage / "summary.json") for stage in stages[1:-1]]
    files.write_json(output / "layers.json", {"layers": summaries})
    files.remove(folder)
