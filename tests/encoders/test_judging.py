"""Answers are judged in their task's terms, and only near ties are excused."""

import numpy as np
import pytest

from npu_assets.encoders.agreement import Decision, compare_answers, measure_least_cosine

SAME, TIE, WRONG = True, Decision(False, True), Decision(False, False)


def decide(task, wanted, found, activation="softmax"):
    settings = {"task": task, "activation": activation}
    return [d.is_same or d for d in compare_answers(settings, wanted, found)[1]]


def labels(**scores):
    rows = [{"label": label, "score": score} for label, score in scores.items()]
    return {"labels": sorted(rows, key=lambda row: -row["score"])}


def test_a_turned_label_is_excused_only_near_a_tie():
    wanted = [labels(a=0.9, b=0.1), labels(a=0.52, b=0.48), labels(a=0.02, b=0.01)]
    found = [labels(a=0.8, b=0.2), labels(a=0.4, b=0.6), labels(a=0.01, b=0.02)]
    assert decide("image-classification", wanted, found) == [SAME, TIE, WRONG]


def test_several_labels_are_compared_as_a_set():
    wanted = [labels(a=0.9, b=0.8), labels(a=0.9, b=0.55), labels(a=0.9, b=0.8)]
    found = [labels(a=0.7, b=0.9), labels(a=0.9, b=0.45), labels(a=0.9, b=0.45)]
    assert decide("text-classification", wanted, found, "sigmoid") == [SAME, TIE, WRONG]


def test_a_rerankers_order_counts_and_not_its_scale():
    wanted, found = ([{"score": score} for score in side] for side in ([0, 5, 9], [10, 30, 20]))
    assert decide("reranking", wanted, found) == [SAME, SAME, WRONG]


def test_embeddings_that_swap_places_lose_their_neighbours():
    wanted = [{"embedding": [np.cos(angle), np.sin(angle)]} for angle in (0, 0.3, 0.9, 2)]
    swapped = [wanted[2], wanted[1], wanted[0], wanted[3]]
    assert set(decide("embedding", wanted, wanted)) == {SAME}
    assert WRONG in decide("embedding", wanted, swapped)
    assert measure_least_cosine(wanted, swapped) == pytest.approx(np.cos(0.9))


def test_boxes_match_by_label_and_overlap():
    def boxes(*rows):
        return [
            {"detections": [dict(zip(("label", "score", "box"), r, strict=True)) for r in rows]}
        ]

    wanted = boxes(("cat", 0.9, [0, 0, 10, 10]), ("dog", 0.9, [0, 0, 4, 4]), ("cow", 0.52, [0] * 4))
    found = boxes(("cat", 0.8, [0, 0, 10, 9]), ("dog", 0.9, [2, 0, 6, 4]))
    assert decide("object-detection", wanted, found) == [SAME, WRONG, TIE, WRONG]


def test_an_entity_must_have_the_same_extent():
    one = {"label": "PER", "start": 0, "end": 7, "score": 0.9}
    wanted, found = (
        [{"entities": [one]}] * 2,
        [{"entities": [one]}, {"entities": [one | {"end": 3}]}],
    )
    assert decide("token-classification", wanted, found) == [SAME, WRONG, WRONG]
