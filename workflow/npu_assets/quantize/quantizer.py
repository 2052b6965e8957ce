"""The quantize step: a checkpoint and calibration tokens in, integer weights and ranges out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.isolation import isolated
from npu_assets.base.progress import say, track
from npu_assets.models.architecture import Decoder
from npu_assets.models.reference import rms_norm, tables_of
from npu_assets.models.tensors import EMBEDDING, FINAL_NORM, HEAD, Floats
from npu_assets.models.weights import Weights
from npu_assets.quantize.arithmetic import Workers, pinned_environment
from npu_assets.quantize.bit_allocation import Width, allocate
from npu_assets.quantize.calibration import LayerCalibration, Spool, fit
from npu_assets.quantize.forward import Forward
from npu_assets.quantize.limits import limit
from npu_assets.quantize.quantized import Matrix, Piece
from npu_assets.quantize.rotation import rotate, rotate_layer
from npu_assets.quantize.rounding import round_to_bytes
from npu_assets.quantize.sensitivity import measure_harm

# Nearest rounding needs the noisy stream only to report its error.
_REPORTED_SEQUENCES = 1
_LOGIT_ROWS = 512


@dataclass(frozen=True)
class _Job:
    checkpoint: Path
    sequences: list[list[int]]
    precision: str
    context_length: int
    block_scales: bool
    bits: float | None
    head_bits: int
    folder: Path
    threads: int


def _summary(index: int, piece: Piece, sqnr: float, decoder: Decoder) -> dict[str, object]:
    size = sum(matrix.stored_bits for matrix in piece.matrices.values())
    return {
        "layer": index,
        "sqnr_db": round(sqnr, 2),
        "bits_per_weight": round(size / decoder.layer_weights, 4),
        "bits": {name: matrix.bits for name, matrix in piece.matrices.items()},
    }


class _Run:
    """Each stage ends by renaming its folder into place, which is all that resuming needs."""

    def __init__(self, job: _Job) -> None:
        self.job, self.workers = job, Workers(job.threads)
        self.weights = Weights(job.checkpoint)
        self.decoder = self.weights.decoder
        self.count = len(job.sequences)
        self.followed = self.count if job.precision == "w4a16" else _REPORTED_SEQUENCES
        self.followed = min(self.followed, self.count)

    def _spool(self, layer: int, name: str) -> Spool:
        (folder := self.job.folder / f"streams_{layer}" / name).mkdir(parents=True, exist_ok=True)
        return Spool(folder)

    def forget(self, layer: int) -> None:
        """Remove the activations of a finished layer, and any that a stopped run left before it."""
        for finished in range(layer + 1):
            files.remove(self.job.folder / f"streams_{finished}")

    def _vocabulary_matrix(self, part: Callable[[slice], Matrix]) -> Matrix:
        """A matrix with a row for each token, made a few rows at a time."""
        return Matrix.stacked(self.workers.map(part, self.weights.vocabulary_chunks()))

    def forward(self, index: int) -> Forward:
        spec = self.decoder.specs[index]
        layer = rotate_layer(self.weights.layer(index), self.decoder, spec)
        return Forward(self.decoder, spec, layer, *tables_of(spec, self.job.context_length))

    def embedding(self, folder: Path) -> None:
        def part(rows: slice) -> Matrix:
            floats = self.weights.read(EMBEDDING, rows) * self.decoder.embedding_scale
            return round_to_bytes(rotate(floats))

        table, streams = self._vocabulary_matrix(part), self._spool(0, "entering")
        limits = {"embedded": limit(127 * float(table.scales.max()), 1)}
        Piece({"embedding": table}, limits=limits).save(folder / "embedding.safetensors")

        def enter(i: int) -> None:
            streams.write("exact", i, rotate(self.weights.embed(ids := self.job.sequences[i])))
            streams.write("noisy", i, table.codes[ids] * table.scales[ids, None])

        self.workers.map(enter, range(self.count))

    def widths(self) -> list[dict[str, Width]] | None:
        if self.job.precision != "w4a16":
            return None
        path, blocks = self.job.folder / "harm.json", self.job.block_scales
        if not path.exists():
            states = [rotate(self.weights.embed(ids)) for ids in self.job.sequences[:2]]
            harm = measure_harm(self.decoder, self.forward, states, blocks, self.workers)
            files.write_json(path, {"harm": harm})
        return allocate(files.read_json(path)["harm"], self.decoder, blocks, self.job.bits)

    def _calibration(self, index: int, bits: dict[str, Width] | None) -> LayerCalibration:
        return LayerCalibration(
            exact=self.forward(index),
            before=self._spool(index, "entering"),
            after=self._spool(index + 1, "entering"),
            scratch=self._spool(index, "within"),
            sequences=self.count,
            followed=self.followed,
            bits=bits,
            workers=self.workers,
        )

    def layers(
        self, first: int, widths: list[dict[str, Width]] | None
    ) -> Iterator[LayerCalibration]:
        """Each is ready to quantise, and the next one has started. Two are in memory at once."""
        ahead = (
            self._calibration(index, widths[index] if widths else None)
            for index in range(first, self.decoder.layers)
        )
        if current := next(ahead, None):
            current.start()
        while current:
            following = next(ahead, None)
            current.observe()
            if following:
                following.start()
            yield current
            current = following

    def layer(self, index: int, calibration: LayerCalibration, folder: Path) -> None:
        piece, sqnr = calibration.quantize()
        if not np.isfinite([sqnr, *piece.limits.values()]).all():
            raise BuildError(f"Layer {index} overflows in float32. Check the checkpoint's weights.")
        piece.save(folder / f"layer_{index}.safetensors")
        files.write_json(folder / "summary.json", _summary(index, piece, sqnr, self.decoder))

    def head(self, folder: Path) -> None:
        before = self._spool(self.decoder.layers, "entering")

        def sample(i: int) -> list[Floats]:
            exact = rms_norm(before.read("exact", i), self.decoder.epsilon)
            if self.followed < self.count:
                return [exact]
            noisy = rms_norm(before.read("noisy", i), self.decoder.epsilon)
            return [noisy, exact - noisy]

        def part(rows: slice) -> Matrix:
            floats = rotate(self.weights.read(HEAD, rows) * gain)
            return gptq.round(gptq.adjusted(floats), self.job.head_bits, self.job.block_scales)

        gain = self.weights.gain(FINAL_NORM) * self.decoder.logit_scale
        gptq = fit(sample, self.count, self.workers)
        head = self._vocabulary_matrix(part)
        each = -(-_LOGIT_ROWS // self.count)
        states = (before.read("exact", i) for i in range(self.count))
        rows = np.concatenate([x[:: -(-len(x) // each)].copy() for x in states])
        x = rms_norm(rows, self.decoder.epsilon)
        peaks = self.workers.map(
            lambda chunk: float(np.abs(x @ head.rows(chunk).values().T).max()),
            self.weights.vocabulary_chunks(),
        )
        limits = {"norm": self.decoder.hidden_size**0.5, "head": limit(max(peaks), 3)}
        Piece({"head": head}, limits=limits).save(folder / "head.safetensors")


def _stages(folder: Path, layers: int) -> list[Path]:
    return [folder / name for name in ("embedding", *map(str, range(layers)), "head")]


def _calibrate(job: _Job) -> None:
    run = _Run(job)
    stages = _stages(job.folder, run.decoder.layers)
    left = [number for number, stage in enumerate(stages) if not stage.exists()]
    if 1 < len(stages) - len(left) <= run.decoder.layers:
        say(f"  Quantising: resuming at layer {left[0] - 1}")
    layers = run.layers(max(len(stages) - len(left) - 1, 0), run.widths())
    for number in track(left, "Quantising"):
        index = number - 1
        with files.staged(stages[number]) as draft:
            draft.mkdir()
            if number == 0:
                run.embedding(draft)
            elif index < run.decoder.layers:
                run.layer(index, next(layers), draft)
            else:
                run.head(draft)
        run.forget(index)


def quantize(
    *,
    checkpoint: Path,
    tokens: Path,
    precision: str,
    context_length: int,
    output: Path,
    work: Path,
    block_scales: bool = True,
    bits: float | None = None,
    head_bits: int = 8,
    threads: int = 1,
) -> None:
    """Write the folder that `quantized.py` describes. `work` lets a killed run resume by layer."""
    decoder = Weights(checkpoint).decoder
    sequences = [ids[:context_length] for ids in files.read_json(tokens)["sequences"] if ids]
    if max(map(len, sequences), default=0) < 2:
        raise BuildError("The calibration text is empty. Give it a few thousand words.")
    asked = sequences, precision, context_length, block_scales, bits, head_bits
    folder = work / files.digest(asked)
    job = _Job(checkpoint, *asked, folder, threads)
    isolated(partial(_calibrate, job), "Quantising", env=pinned_environment())

    output.mkdir()
    files.write_json(output / "config.json", decoder.config)
    stages = _stages(folder, decoder.layers)
    for stage in stages:
        for path in stage.glob("*.safetensors"):
            files.link(path, output / path.name)
    summaries = [files.read_json(stage / "summary.json") for stage in stages[1:-1]]
    files.write_json(output / "layers.json", {"layers": summaries})
    files.remove(folder)
