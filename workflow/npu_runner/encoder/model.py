"""An encoder joins the preprocessing, the graphs and the postprocessing that task.json names."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .answers import Json, activate, find_detections, find_entities, rank_labels
from .pooling import DENSE_WEIGHTS, Floats, pool
from .text import TextEncoder, Tokens

if TYPE_CHECKING:
    from PIL import Image

_TEXT_COUNTS = {"reranking": (2,), "text-classification": (1, 2)}
_ADVICE_ON_TEXTS = {
    "reranking": (
        "Give it a query and a passage. If it scores single texts, build it with"
        " `task: text-classification`."
    ),
    "text-classification": "Give it one text or two.",
}


class Embeddings(NamedTuple):
    """These are the embeddings of several texts, with a row or an item for each."""

    vectors: Floats
    token_counts: list[int]
    """The number of tokens that the model read."""
    dropped_tokens: list[int]
    """The number of tokens that did not fit."""


def open_on_cpu(path: Path) -> Any:
    """Open an ONNX Runtime session that runs the graph as it is written, on the CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


class Encoder:
    """An encoder answers for one text, pair or picture at a time. Bad input is a `ValueError`.

    With `open_on_npu`, which makes an ONNX Runtime session from a path, it runs the compiled
    graphs, and takes the shortest that a text fits in. Otherwise it runs on the CPU.
    """

    def __init__(self, folder: Path, open_on_npu: Callable[[Path], Any] | None = None) -> None:
        self.settings: Json = json.loads((folder / "task.json").read_bytes())
        self.task: str = self.settings["task"]
        self._folder, self._open = folder, open_on_npu or open_on_cpu
        self._graphs = self.settings["compiled"] if open_on_npu else [self.settings["portable"]]
        self._sessions: dict[str, Any] = {}
        text = self.settings.get("text")
        self._text = TextEncoder(folder, text) if text else None
        dense = folder / DENSE_WEIGHTS
        self._dense_weights = dict(np.load(dense)) if dense.exists() else {}

    def _run(self, graph: Mapping[str, Any], inputs: Sequence[Any]) -> list[Floats]:
        if graph["file"] not in self._sessions:
            self._sessions[graph["file"]] = self._open(self._folder / graph["file"])
        session = self._sessions[graph["file"]]
        names = [value.name for value in session.get_inputs()]
        return [output[0] for output in session.run(None, dict(zip(names, inputs, strict=True)))]

    def tokenize(self, texts: Sequence[str]) -> Tokens:
        """Tokenise one text, or a pair if the task takes pairs."""
        if not self._text:
            raise ValueError(f"This model is for {self.task}. Give it a picture, and no text.")
        if len(texts) not in _TEXT_COUNTS.get(self.task, (1,)):
            advice = _ADVICE_ON_TEXTS.get(self.task, "Give it one text.")
            raise ValueError(f"This model is for {self.task}. {advice}")
        return self._text.tokenize(texts)

    def run_tokens(self, tokens: Tokens) -> Floats:
        """Return the output of the shortest graph that fits, without batch axis and padding."""
        assert self._text
        count = len(tokens.encoding)
        graph = next(graph for graph in self._graphs if graph["length"] >= count)
        [output] = self._run(graph, self._text.pad(tokens, graph["length"]))
        return output[:count] if output.ndim == 2 else output

    def run_pixels(self, pixels: Floats) -> list[Floats]:
        """Return the graph's outputs for a preprocessed picture, without the batch axis."""
        return self._run(self._graphs[0], [pixels])

    def answer_text(self, texts: Sequence[str]) -> Json:
        """Answer for one text or pair. If that was cut, `dropped_tokens` says by how much."""
        tokens = self.tokenize(texts)
        output, answer = self.run_tokens(tokens), dict[str, Any]()
        if self.task == "embedding":
            answer["embedding"] = self._pool(output).tolist()
        elif self.task == "reranking":
            answer["score"] = float(self._score(output)[0])
        elif self.task == "token-classification":
            labels, scores = self.settings["labels"], self._score(output)
            answer["entities"] = find_entities(scores, labels, tokens.encoding, texts[0])
        else:
            answer["labels"] = rank_labels(self._score(output), self.settings["labels"])
        if tokens.dropped:
            answer["dropped_tokens"] = tokens.dropped
        return answer

    def answer_picture(self, picture: "Image.Image") -> Json:
        """Answer for one RGB picture."""
        from .pictures import preprocess  # a model for text does without Pillow

        if self._text:
            raise ValueError(f"This model is for {self.task}. Give it text, and no picture.")
        return self.answer_pixels(preprocess(picture, self.settings["picture"]), picture.size)

    def answer_pixels(self, pixels: Floats, size: tuple[int, int]) -> Json:
        """Answer for a preprocessed picture, whose width and height were `size`."""
        first, *others = self.run_pixels(pixels)
        if self.task == "image-features":
            return {"embedding": first.tolist()}
        labels = self.settings["labels"]
        if self.task == "object-detection":
            return {"detections": find_detections(first, others[0], labels, size)}
        return {"labels": rank_labels(self._score(first), labels)}

    def embed(self, texts: Sequence[str]) -> Embeddings:
        """Embed each text by itself, with a model for sentence embeddings."""
        if self.task != "embedding":
            raise ValueError(f"This model is for {self.task}, and gives no sentence embeddings.")
        tokenized = [self.tokenize([text]) for text in texts]
        vectors = [self._pool(self.run_tokens(tokens)) for tokens in tokenized]
        return Embeddings(
            np.array(vectors, np.float32),
            token_counts=[len(tokens.encoding) for tokens in tokenized],
            dropped_tokens=[tokens.dropped for tokens in tokenized],
        )

    def describe_cut(self, answer: Mapping[str, Any]) -> str:
        """Say how much of an answer's text was not read."""
        text = self.settings["text"]
        end = "last" if text["truncation_side"] == "right" else "first"
        return (
            f"The model takes {text['length']} tokens, so it did not read the {end}"
            f" {answer['dropped_tokens']}."
        )

    def _pool(self, states: Floats) -> Floats:
        return pool(states, self.settings["modules"], self._dense_weights)

    def _score(self, logits: Floats) -> Floats:
        return activate(logits, self.settings["activation"])
