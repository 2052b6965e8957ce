"""Examples are the texts and pictures that people have, each perhaps with its label."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from npu_assets.base import files, progress
from npu_assets.base.errors import BuildError, did_you_mean
from npu_assets.boards.images import SUFFIXES
from npu_assets.config.model_files import sample_files
from npu_assets.encoders.tasks import TASKS

_MAX_TEXT_BYTES = 1 << 30
_PAIR_KEYS = (
    *(("text", "text_pair"), ("sentence1", "sentence2"), ("premise", "hypothesis")),
    *(("query", "passage"), ("query", "document"), ("query", "positive"), ("question", "answer")),
    ("anchor", "positive"),
)
_TEXT_KEYS = ("text", "sentence", "content", "query")
_UNLABELLED = -1  # as in GLUE's test sets


class Example(NamedTuple):
    """An example is a text, a pair of texts or a picture."""

    place: str
    """Where it stands, for messages."""
    texts: tuple[str, ...] = ()
    picture: Path | None = None
    label: str | int | None = None
    folder: str | None = None
    """The name of its subfolder, which may be its class."""


def _find_texts(record: Any, place: str) -> tuple[str, ...]:
    found = [record] if isinstance(record, str) else record
    if isinstance(record, dict):
        choices = (*_PAIR_KEYS, *((key,) for key in _TEXT_KEYS))
        keys = next((keys for keys in choices if all(map(record.get, keys))), ())
        found = [record[key] for key in keys]
        if not found and isinstance(record.get("tokens"), list):
            found = [" ".join(map(str, record["tokens"]))]
    is_usable = isinstance(found, list) and len(found) in (1, 2)
    if not (is_usable and all(isinstance(text, str) for text in found)):
        raise BuildError(
            f'{place} has no text. Write it as {{"text": "…"}}, or a pair as {{"query": "…",'
            ' "passage": "…"}.'
        )
    return tuple(text.encode(errors="replace").decode() for text in found)


def _parse_json(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BuildError(f"{place} is not JSON ({error}). Correct it.") from error


def _read_records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    if path.suffix.lower() == ".json" and text.lstrip().startswith("["):
        items = _parse_json(text, str(path))
        yield from ((f"{path}, item {n}", item) for n, item in enumerate(items, 1))
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            place = f"{path}, line {number}"
            yield place, _parse_json(line, place)


def _read_text_file(path: Path, task: str) -> Iterator[Example]:
    text = files.read_text(path, _MAX_TEXT_BYTES)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        for place, record in _read_records(path, text):
            label = record.get("label") if isinstance(record, dict) else None
            is_label = isinstance(label, str | int) and label != _UNLABELLED
            yield Example(place, _find_texts(record, place), label=label if is_label else None)
        return
    for number, line in enumerate(text.split("\n"), 1):
        place, columns = f"{path}, line {number}", [part.strip() for part in line.split("\t")]
        is_header = number == 1 and len(columns) > 1 and columns[-1].lower() == "label"
        if is_header or not line.strip():
            continue
        if task == "text-classification" and len(columns) > 1 and columns[-1]:
            yield Example(place, _find_texts(columns[:-1], place), label=columns[-1])
        elif task == "reranking":
            yield Example(place, tuple(columns[:2]))
        else:
            yield Example(place, (line.strip(),))


def _read_folder(folder: Path, task: str) -> Iterator[Example]:
    takes_pictures, found = TASKS[task].takes_pictures, sample_files(folder)
    suffixes = SUFFIXES if takes_pictures else (".txt",)
    for path in found:
        if path.suffix.lower() not in suffixes:
            continue
        example = Example(str(path), folder=path.parent.name if path.parent != folder else None)
        if takes_pictures:
            yield example._replace(picture=path)
        elif text := files.read_text(path, _MAX_TEXT_BYTES).strip():
            yield example._replace(texts=(text,))


def _fit_to_task(example: Example, task: str) -> list[Example]:
    """A model that takes single texts gets both halves of a pair."""
    if task == "reranking" and len(example.texts) != 2:
        raise BuildError(
            f"{example.place} is one text, and a reranker takes a query and a passage. Put a tab"
            ' between them, or write JSONL: {"query": "…", "passage": "…"}.'
        )
    if task in ("embedding", "token-classification"):
        return [example._replace(texts=(text,)) for text in example.texts]
    return [example]


def read_examples(path: Path, task: str) -> list[Example]:
    """Read a text file, a JSON or JSONL file, or a folder of texts or of pictures."""
    takes_pictures = TASKS[task].takes_pictures
    wanted = "a folder of pictures" if takes_pictures else "a .txt or .jsonl file of texts"
    if path.is_dir():
        found = list(_read_folder(path, task))
    elif takes_pictures or path.suffix.lower() in (".npz", ".npy", ".csv", ".parquet"):
        raise BuildError(
            f"{path} cannot be read as samples for {TASKS[task].title}. Name {wanted}."
        )
    else:
        found = list(_read_text_file(path, task))
    if not found:
        raise BuildError(f"{path} holds no samples for {TASKS[task].title}. Name {wanted}.")
    return [fitted for example in found for fitted in _fit_to_task(example, task)]


def _fold(name: str) -> str:
    return name.replace("_", " ").strip().casefold()


def _index_labels(labels: Sequence[str]) -> dict[str, int]:
    """A class goes by its name, or by any of its synonyms, as in "tabby, tabby cat"."""
    synonyms = {_fold(word): n for n, label in enumerate(labels) for word in label.split(",")}
    return synonyms | {_fold(label): n for n, label in enumerate(labels)}


def resolve_labels(examples: Sequence[Example], labels: Sequence[str]) -> list[Example]:
    """Give each labelled example the index of its class. A folder need not be named after one."""
    by_name, numbers = _index_labels(labels), {str(n): n for n in range(len(labels))}
    folders = {example.folder for example in examples if example.folder}
    by_folder = numbers | by_name if folders == numbers.keys() else by_name
    if unknown := sorted(name for name in folders if _fold(name) not in by_folder):
        progress.say(
            f"  Folders that name no label of the model, and give no accuracy: {len(unknown)},"
            f" such as {unknown[0]}"
        )

    def resolve(example: Example) -> int | None:
        if example.label is None:
            return by_folder.get(_fold(example.folder or "/"))
        if isinstance(example.label, int):
            index = numbers.get(str(int(example.label)))
        else:
            index = by_name.get(_fold(example.label), numbers.get(example.label))
        if index is None:
            hint = did_you_mean(str(example.label), labels)
            raise BuildError(
                f"{example.place} has the label {example.label!r}, which the model has not.{hint}"
                f" Give a name such as {labels[0]!r}, or a number from 0 to {len(labels) - 1}."
            )
        return index

    return [example._replace(label=resolve(example)) for example in examples]
