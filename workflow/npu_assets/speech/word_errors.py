"""The word error rate of transcripts, in which case and punctuation do not count."""

import re
import unicodedata
from collections.abc import Sequence

import jiwer

# Thai, Lao, Burmese, Khmer, kana and Chinese are written without spaces.
_UNSPACED = re.compile("([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff])")
_APOSTROPHES = re.compile("['\u2019]")


def normalize_words(text: str) -> str:
    """Return a text's words with single spaces. In a script without spaces, each sign is a word."""
    folded = _APOSTROPHES.sub("", unicodedata.normalize("NFKC", text).casefold())
    bare = "".join(" " if unicodedata.category(sign)[0] in "PS" else sign for sign in folded)
    return " ".join(_UNSPACED.sub(r" \1 ", bare).split())


def measure_word_error_rate(truths: Sequence[str], transcripts: Sequence[str]) -> float:
    """Return the words that are replaced, missing or added, as a share of all the true words."""
    return float(jiwer.wer([*map(normalize_words, truths)], [*map(normalize_words, transcripts)]))
