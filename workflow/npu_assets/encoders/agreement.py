"""A quantised model's answers are compared with the float model's, in the terms of their task.

A decision that the float model itself nearly takes the other way is a near tie. It may go either
way, since any rounding at all could turn it.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from npu_runner.encoder.answers import MIN_DETECTION_SCORE, Json, activate

_TIED_SCORE_RATIO = 0.8  # of the best label's score
_TIED_GAP = 0.1  # of the spread of all similarities, or of all a reranker's scores
_UNSURE_MARGIN = 0.1  # above a threshold of one half
_MIN_IOU = 0.8


class Decision(NamedTuple):
    """A decision is one label, neighbour, order, entity or box."""

    is_same: bool
    is_near_tie: bool

    @property
    def is_acceptable(self) -> bool:
        """Whether it counts towards `min_agreement`."""
        return self.is_same or self.is_near_tie


Answers = Sequence[Json]


def _list_unit_vectors(answers: Answers) -> Any:
    vectors = np.array([answer["embedding"] for answer in answers])
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def measure_least_cosine(wanted: Answers, found: Answers) -> float:
    """Return the least cosine between an embedding and its float counterpart."""
    return float((_list_unit_vectors(wanted) * _list_unit_vectors(found)).sum(axis=1).min())


def _compare_orders(wanted: Any, found: Any, tied_gap: float) -> Iterator[Decision]:
    for one, other in combinations(range(len(wanted)), 2):
        gap = wanted[one] - wanted[other]
        is_same = np.sign(gap) == np.sign(found[one] - found[other])
        yield Decision(bool(is_same), bool(abs(gap) < tied_gap))


def compare_neighbours(wanted: Answers, found: Answers, count: int = 5) -> Iterator[Decision]:
    """Compare the order of each sample's `count` nearest neighbours, two at a time."""
    if len(wanted) < 3:
        return
    exact, rounded = (units @ units.T for units in map(_list_unit_vectors, (wanted, found)))
    tied_gap = _TIED_GAP * exact[np.triu_indices(len(exact), 1)].std()
    for own in range(len(exact)):
        nearest = [other for other in np.argsort(-exact[own]) if other != own][:count]
        yield from _compare_orders(exact[own, nearest], rounded[own, nearest], tied_gap)


def compare_rankings(wanted: Answers, found: Answers) -> Iterator[Decision]:
    """Compare the order of a reranker's scores, two samples at a time."""
    exact, rounded = (np.array([answer["score"] for answer in side]) for side in (wanted, found))
    return _compare_orders(exact, rounded, _TIED_GAP * exact.std())


def compare_labels(wanted: Answers, found: Answers, activation: str) -> Iterator[Decision]:
    """Compare the best label. Where several can apply, compare all that pass one half."""
    for exact, rounded in zip(wanted, found, strict=True):
        best = exact["labels"][0]
        if activation == "sigmoid":
            chosen = {row["label"] for row in rounded["labels"] if row["score"] > 0.5}
            turned = [r for r in exact["labels"] if (r["score"] > 0.5) != (r["label"] in chosen)]
            yield Decision(not turned, all(abs(r["score"] - 0.5) < _UNSURE_MARGIN for r in turned))
            continue
        label = rounded["labels"][0]["label"]
        own = next(row for row in exact["labels"] if row["label"] == label)
        scores = np.array([own["score"], best["score"]])
        scores = activate(scores, "softmax") if activation == "none" else scores
        yield Decision(label == best["label"], bool(scores[0] > _TIED_SCORE_RATIO * scores[1]))


def _compare_findings(
    wanted: Sequence[Json], found: Sequence[Json], matches: Callable[[Json, Json], bool]
) -> Iterator[Decision]:
    """Pair off what both models found. What only one found counts against the quantised one."""
    unmatched = list(found)
    for exact in wanted:
        match = next((rounded for rounded in unmatched if matches(exact, rounded)), None)
        if match:
            unmatched.remove(match)
        yield Decision(bool(match), exact["score"] < MIN_DETECTION_SCORE + _UNSURE_MARGIN)
    for rounded in unmatched:
        yield Decision(False, rounded["score"] < MIN_DETECTION_SCORE + _UNSURE_MARGIN)


def _is_same_entity(one: Json, other: Json) -> bool:
    return all(one[key] == other[key] for key in ("label", "start", "end"))


def compare_entities(wanted: Answers, found: Answers) -> Iterator[Decision]:
    """Compare entities by their label and their place in the text."""
    for exact, rounded in zip(wanted, found, strict=True):
        yield from _compare_findings(exact["entities"], rounded["entities"], _is_same_entity)


def _is_same_object(one: Json, other: Json) -> bool:
    boxes = np.array([one["box"], other["box"]])
    overlap = np.maximum(boxes[:, 2:].min(axis=0) - boxes[:, :2].max(axis=0), 0).prod()
    union = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1).sum() - overlap
    return bool(one["label"] == other["label"] and overlap >= _MIN_IOU * union)


def compare_detections(wanted: Answers, found: Answers) -> Iterator[Decision]:
    """Compare detections by their label and the intersection over union of their boxes."""
    for exact, rounded in zip(wanted, found, strict=True):
        yield from _compare_findings(exact["detections"], rounded["detections"], _is_same_object)


def compare_answers(settings: Json, wanted: Answers, found: Answers) -> tuple[str, list[Decision]]:
    """Return what the task's decisions are called, and how each came out."""
    match settings["task"]:
        case "embedding" | "image-features":
            return "orders of neighbours", list(compare_neighbours(wanted, found))
        case "reranking":
            return "orders of two scores", list(compare_rankings(wanted, found))
        case "token-classification":
            return "entities", list(compare_entities(wanted, found))
        case "object-detection":
            return "boxes", list(compare_detections(wanted, found))
    return "labels", list(compare_labels(wanted, found, settings["activation"]))
