"""The samples step turns texts or pictures into the arrays that the ONNX rules read."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npu_assets.base import files, progress
from npu_assets.base.errors import BuildError
from npu_assets.boards import made_samples
from npu_assets.boards.sample_split import choose_held_out, spread_evenly
from npu_assets.bundle.task_file import TASK_FILE
from npu_assets.encoders.examples import Example, read_examples, resolve_labels
from npu_assets.encoders.photographs import list_built_in_pictures
from npu_assets.encoders.texts import list_built_in_texts
from npu_runner.encoder.pictures import open_picture, preprocess
from npu_runner.encoder.text import TextEncoder

_MOST_CALIBRATED, _MOST_JUDGED = 128, 500


def _read_distinct(path: Path, settings: dict[str, Any]) -> dict[object, Example]:
    """Key the examples by their content, so that copies count as one."""
    examples = read_examples(path, settings["task"])
    if settings["task"] in ("text-classification", "image-classification"):
        examples = resolve_labels(examples, settings["labels"])
    else:
        examples = [example._replace(label=None) for example in examples]
    return {files.sha256(each.picture) if each.picture else each.texts: each for each in examples}


def _split(
    own: dict[object, Example], given: dict[object, Example]
) -> tuple[list[Example], list[Example], str]:
    """Return what to calibrate on, what to judge by, and the words for the latter."""
    steering = [example for content, example in own.items() if content not in given]
    if given and steering:
        return steering, list(given.values()), "samples of validation.data"
    examples = list(own.values())
    if not (held_out := set(choose_held_out(len(examples)))):
        return examples, examples, "calibration samples (too few to hold any out)"
    steering = [example for index, example in enumerate(examples) if index not in held_out]
    fresh = [examples[index] for index in sorted(held_out)]
    return steering, fresh, "samples held out from calibration"


def _thin_out(examples: Sequence[Example], most: int, purpose: str) -> list[Example]:
    if len(examples) > most:
        progress.say(f"  {purpose} {most} of {len(examples):,} samples, spread evenly")
    return [examples[index] for index in spread_evenly(range(len(examples)), most)]


def _save_pictures(examples: Sequence[Example], settings: dict[str, Any], path: Path) -> list[Any]:
    """Save the pixel values, and return each picture's size."""
    pixels = np.empty((len(examples), 3, settings["height"], settings["width"]), np.float32)
    sizes = []
    for row, example in zip(pixels, examples, strict=True):
        assert example.picture
        picture = open_picture(example.picture)
        try:
            row[:] = preprocess(picture, settings)[0]
        except ValueError as error:
            raise BuildError(f"{example.place}: {error}") from error
        sizes.append(picture.size)
    np.savez(path, pixel_values=pixels)
    return sizes


def _save_texts(
    examples: Sequence[Example], exported: Path, settings: dict[str, Any], path: Path
) -> int:
    """Save the padded tokens, and return how many texts were cut."""
    encoder = TextEncoder(exported, settings)
    tokenized = [encoder.tokenize(example.texts) for example in examples]
    columns = zip(*(encoder.pad(tokens, settings["length"]) for tokens in tokenized), strict=True)
    arrays = dict(zip(settings["inputs"], map(np.concatenate, columns), strict=True))
    np.savez(path, allow_pickle=False, **arrays)
    return sum(tokens.dropped > 0 for tokens in tokenized)


def _save(
    examples: Sequence[Example], exported: Path, settings: dict[str, Any], path: Path
) -> dict[str, Any]:
    """Save the arrays, and return what else the check of the answers needs to know."""
    about: dict[str, Any] = {"labels": [example.label for example in examples]}
    try:
        if "picture" in settings:
            return about | {"sizes": _save_pictures(examples, settings["picture"], path)}
        cut = _save_texts(examples, exported, settings["text"], path)
    except ValueError as error:
        raise BuildError(str(error)) from error
    return about | {"texts": [example.texts for example in examples], "cut": cut}


def write_samples(
    *,
    exported: Path,
    photographs: Path | None = None,
    calibration: Path | None = None,
    data: Path | None = None,
    output: Path,
) -> None:
    """Write the samples to calibrate on and to judge by. Built-in ones stand in for any missing."""
    settings = files.read_json(exported / TASK_FILE)
    given = _read_distinct(data, settings) if data else {}
    built_in = "crops of built-in photographs" if "picture" in settings else "built-in texts"
    if calibration:
        steering, fresh, origin = _split(_read_distinct(calibration, settings), given)
    else:
        if photographs:
            steering, fresh = list_built_in_pictures(photographs, output.parent)
        else:
            steering, fresh = list_built_in_texts(settings["task"], settings["text"]["length"])
        fresh = list(given.values()) or fresh
        origin = "samples of validation.data" if given else built_in
    steering = _thin_out(steering, _MOST_CALIBRATED, "Calibrating on")
    fresh = _thin_out(fresh, _MOST_JUDGED, "Judging by")
    output.mkdir()
    calibrated = _save(steering, exported, settings, output / made_samples.CALIBRATION)
    judged = _save(fresh, exported, settings, output / made_samples.EVALUATION)
    cut = judged.get("cut", 0) if calibration or data else 0
    if calibration:
        cut += calibrated.get("cut", 0)
    if cut:
        progress.say(f"  Samples that are cut to {settings['text']['length']} tokens: {cut}")
    words = {"origin": origin, "built_in_calibration": None if calibration else built_in}
    files.write_json(output / made_samples.ABOUT, judged | words)
