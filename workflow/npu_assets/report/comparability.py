"""Deciding which builds' figures may stand side by side: those measured on the same data."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Measure:
    """A measure groups figures that compare only if they were measured on the same data."""

    title: str
    data: str
    figures: tuple[str, ...]
    """The fields of a build that hold them."""
    digest: str
    """The field of a build that identifies the data."""
    remedy: str


MEASURES = (
    Measure(
        "KL and top-1 agreement",
        "text",
        ("kl", "top1"),
        "text_sha256",
        "Give the entries the same `validation.text`, and build them again.",
    ),
    Measure(
        "Signal-to-noise ratios",
        "samples",
        ("sqnr_db",),
        "samples_sha256",
        "Give the entries the same `validation.data`, `validation.samples` and preprocessing, and"
        " build them again.",
    ),
    Measure(
        "Encoders' answers",
        "samples",
        ("agreement", "cosine", "accuracy", "float_accuracy"),
        "answers_sha256",
        "Give the entries the same samples, all run by `validation.samples`, and build again.",
    ),
    Measure(
        "Task scores",
        "tasks",
        ("task_score", "task_interval", "float_task_score"),
        "tasks_sha256",
        "Give the entries the same `validation.tasks`, and build them again.",
    ),
)


def find_outsiders(digests: Mapping[str, str | None]) -> list[str]:
    """Name the builds outside the largest group that shares its data, or all if no two share it.

    `digests` has each build that was measured. One whose data is unknown shares it with no other.
    """
    if len(digests) < 2:
        return []
    counts = Counter(digest for digest in digests.values() if digest)
    shared = [digest for digest, count in counts.most_common(1) if count > 1]
    return [name for name, digest in digests.items() if digest not in shared]


def explain(measure: Measure, digests: Mapping[str, str | None], outsiders: list[str]) -> str:
    """Say why the figures of `outsiders` are left out, and how to get comparable ones."""
    others = [name for name in digests if name not in outsiders]
    unknown = [name for name in outsiders if not digests[name]]
    cause = "are not known to come from" if unknown else "were not measured on"
    against = f" as those of {', '.join(others)}" if others else ""
    sentences = [
        f"{measure.title} of {', '.join(outsiders)} {cause} the same {measure.data}{against},"
        " so they do not compare and are left out."
    ]
    if unknown:
        sentences.append(
            f"An earlier release recorded no digest of the {measure.data} of {', '.join(unknown)}."
        )
    return " ".join([*sentences, measure.remedy])
