"""These model-written texts calibrate and judge a text encoder whose entry names none."""

from collections.abc import Sequence
from pathlib import Path

from npu_assets.encoders.examples import Example, read_examples

_TOKENS_A_PASSAGE, _FEWEST_JOINED = 19, 6


def _vary(pairs: Sequence[Example], task: str, joined: int) -> list[Example]:
    """Mix short texts with long ones, and for a reranker, right passages with wrong ones."""
    queries, passages = zip(*(pair.texts for pair in pairs), strict=True)
    examples = []
    for index, pair in enumerate(pairs):
        following = [passages[(index + step) % len(pairs)] for step in range(1, joined + 1)]
        short = following[0] if task == "reranking" else queries[index]
        kinds = (passages[index], short, " ".join(following))
        text = kinds[index % len(kinds)]
        texts = (queries[index], text) if task == "reranking" else (text,)
        examples.append(pair._replace(texts=texts))
    return examples


def list_built_in_texts(task: str, length: int) -> tuple[list[Example], list[Example]]:
    """Return the examples to calibrate on and those to judge by, which share no sentence.

    The long ones about fill `length` tokens.
    """
    joined = max(length // _TOKENS_A_PASSAGE, _FEWEST_JOINED)
    calibration, evaluation = (
        _vary(read_examples(Path(__file__).with_name(name), "reranking"), task, joined)
        for name in ("calibration.tsv", "evaluation.tsv")
    )
    return calibration, evaluation
