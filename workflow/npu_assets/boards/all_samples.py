"""The `all_samples` check runs the quantised model on every sample, on the CPU."""

import hashlib
from collections.abc import Callable, Iterator, Sequence

from npu_assets.base import progress
from npu_assets.boards.evaluation import Reference
from npu_assets.boards.interface import Array, Interface, to_real, to_stored
from npu_assets.boards.recording import Recording
from npu_assets.boards.sample_split import SampleSplit
from npu_assets.boards.samples import Sample
from npu_assets.bundle.results import Check, judge
from npu_assets.qnn.metadata import Tensor
from npu_runner.scoring.recorded import add_to_digest
from npu_runner.scoring.score import Score

_FAULTS_SHOWN = 4
_ENOUGH_SAMPLES = 32
_ADVICE = "Try a higher precision or more varied calibration data."


def _pick_every_sample(split: SampleSplit) -> Iterator[tuple[bool, Sample]]:
    """Yield each sample once, after whether the reported figures come from it."""
    yield from ((True, sample) for sample in split.evaluation.pick(split.judged))
    if split.fresh:
        yield from ((False, sample) for sample in split.calibration.pick(split.steering))


def _dequantize(arrays: Sequence[Array], tensors: Sequence[Tensor]) -> list[Array]:
    return [to_real(*pair) for pair in zip(arrays, tensors, strict=True)]


def check_all_samples(
    reference: Reference,
    portable: Interface,
    run: Callable[[Sample], list[Array]],
    split: SampleSplit,
    recording: Recording,
    level: str,
) -> Check:
    """Report on the fresh samples, and hold both those and all together to the limits.

    Samples that steered the build can only flatter it, so they count against it and never for it.
    """
    gates = recording.gates.model_dump(mode="json")
    names = [tensor.name for tensor in portable.outputs]
    fresh, overall = Score(names, gates), Score(names, gates | {"is_excerpt": False})
    count, digest = len(split.judged), hashlib.sha256()
    total = len(split.fresh) + len(split.steering)
    steps = progress.track(range(total), "running every sample")
    for _, (is_reported, sample) in zip(steps, _pick_every_sample(split), strict=True):
        given = _dequantize(sample, reference.model.inputs)
        wanted = _dequantize(reference.run(sample), reference.model.outputs)
        stored = [to_stored(*pair) for pair in zip(given, portable.inputs, strict=True)]
        found = _dequantize(run(stored), portable.outputs)
        mask = None if recording.mask_input is None else given[recording.mask_input]
        ties = {f"out_{n}": stack for n, stack in reference.near_ties(sample).items()}
        overall.add(wanted, found, mask, ties)
        if is_reported:
            fresh.add(wanted, found, mask, ties)
            add_to_digest(digest, given)
    low, findings, metrics = fresh.judge()
    on = f"on {count} {split.origin}"
    if not low:
        low = overall.judge()[0]
        if low:
            on = f"on all {total} samples"
    against = f"against {recording.reference}, {on}"
    faults = [f"{portable.file} is too far off: {', '.join(low[:_FAULTS_SHOWN])}, {against}."]
    success = f"{portable.file} on the CPU: {findings}, {against}."
    if total > count:
        success += f" The limits hold on all {total} samples too."
    if count < _ENOUGH_SAMPLES:
        success += " More samples would give surer figures."
    metrics |= {
        "sample_count": count,
        "origin": split.origin,
        "samples_sha256": digest.hexdigest(),
    }
    return judge("all_samples", level, [*faults, _ADVICE] if low else [], success, metrics=metrics)
