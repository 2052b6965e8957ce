"""Logits become labels, entities or detections, as in the pipelines of `transformers`."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .pooling import Floats

Json = dict[str, Any]

MIN_DETECTION_SCORE = 0.5
_OUTSIDE = "O"
_BEGINNING, _CONTINUING = ("B-", "S-", "U-"), ("I-", "E-", "L-")
_BORDER = re.compile(r"[\s\u3000-\u30ff\u3400-\u9fff]")  # a space, or Chinese or Japanese
_LABELS_SHOWN = 5


def activate(logits: Floats, activation: str) -> Floats:
    """Turn logits into scores by `softmax` over the last axis, by `sigmoid`, or by `none`."""
    values = logits.astype(np.float64)
    if activation == "softmax":
        values = np.exp(values - np.logaddexp.reduce(values, axis=-1, keepdims=True))
    elif activation == "sigmoid":
        values = np.exp(-np.logaddexp(0, -values))
    return values


def rank_labels(scores: Floats, labels: Sequence[str]) -> list[Json]:
    """Return every label with its score, best first."""
    order = np.argsort(-scores, kind="stable")
    return [{"label": labels[index], "score": float(scores[index])} for index in order]


def _begins_word(word_so_far: str, piece: str) -> bool:
    if not word_so_far.strip():  # a token that is only a space opens the word after it
        return piece[:1].isspace()
    return bool(_BORDER.search(word_so_far[-1] + piece[:1]))


def _list_words(encoding: Any, text: str) -> list[list[int]]:
    """Return the indices of each word's tokens.

    Llama's tokenizer takes a whole text for one word, and XLM-R's a whole Chinese sentence. So a
    space begins a word too, and each character of a script without spaces is one.
    """
    words: list[list[int]] = []
    word_ids, offsets = encoding.word_ids, encoding.offsets
    for token, (start, end) in enumerate(offsets):
        if word_ids[token] is None:
            continue
        if words and word_ids[token] == word_ids[token - 1]:
            word_so_far = text[offsets[words[-1][0]][0] : start]
            shares_character = start < offsets[token - 1][1]
            if shares_character or not _begins_word(word_so_far, text[start:end]):
                words[-1].append(token)
                continue
        words.append([token])
    return words


def find_entities(scores: Floats, labels: Sequence[str], encoding: Any, text: str) -> list[Json]:
    """Join words into entities. A word has the label of its first token."""
    tags, offsets = [labels[index] for index in scores.argmax(axis=-1)], encoding.offsets
    spans: list[Json] = []
    for word in _list_words(encoding, text):
        token = word[0]
        tag, start, end = tags[token], offsets[token][0], offsets[word[-1]][1]
        label = tag[2:] if tag.startswith(_BEGINNING + _CONTINUING) else tag
        if not spans or spans[-1]["label"] != label or tag.startswith(_BEGINNING):
            start = end - len(text[start:end].lstrip())  # some tokens hold the space before them
            spans.append({"label": label, "start": start, "scores": []})
        spans[-1]["end"] = end
        spans[-1]["scores"].append(scores[token].max())
    return [
        {
            "label": span["label"],
            "text": text[span["start"] : span["end"]],
            "start": span["start"],
            "end": span["end"],
            "score": float(np.mean(span["scores"])),
        }
        for span in spans
        if span["label"] != _OUTSIDE
    ]


def find_detections(
    logits: Floats, boxes: Floats, labels: Sequence[str], size: tuple[int, int]
) -> list[Json]:
    """Return the likely objects, best first. A box is left, top, right and bottom in pixels.

    `boxes` holds each query's centre, width and height, as shares of the picture's `size`.
    """
    if logits.shape[-1] > len(labels):  # the last class is "no object"
        scores = activate(logits, "softmax")[:, :-1]
    else:
        scores = activate(logits, "sigmoid")
    centres, halves = boxes[:, :2], boxes[:, 2:] / 2
    corners = np.hstack([centres - halves, centres + halves]) * np.tile(size, 2)
    found: list[Json] = [
        {"label": labels[cls], "score": float(scores[query, cls]), "box": corners[query].tolist()}
        for query, cls in np.argwhere(scores > MIN_DETECTION_SCORE)
    ]
    return sorted(found, key=lambda detection: -detection["score"])


def _describe_row(row: Mapping[str, Any]) -> str:
    words = [f"{row['score']:.3f}", row["label"]]
    if "box" in row:
        words.append(str([round(edge) for edge in row["box"]]))
    if "text" in row:
        words.append(json.dumps(row["text"], ensure_ascii=False))
    return "  ".join("".join(filter(str.isprintable, word)) for word in words)


def describe_answer(answer: Mapping[str, Any]) -> str:
    """Word an answer for people. Only the best few of a classifier's labels are shown."""
    if "embedding" in answer:
        return " ".join(f"{value:.5f}" for value in answer["embedding"])
    if "score" in answer:
        return f"{answer['score']:.4f}"
    if "labels" in answer:
        rows = answer["labels"][:_LABELS_SHOWN]
    else:
        rows = answer.get("entities") or answer.get("detections", [])
    return "\n".join(map(_describe_row, rows)) or "Nothing was found."
