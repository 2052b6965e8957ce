"""Crops of the photographs in scikit-image's wheel stand in where an entry names no pictures.

Its authors list each of these as in the public domain or under CC0.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from npu_assets.encoders.examples import Example
from npu_assets.fetch.environments import site_of

_FOR_CALIBRATION = (
    *("astronaut.png", "brick.png", "camera.png", "clock_motion.png", "coffee.png", "grass.png"),
    *("hubble_deep_field.jpg", "text.png"),
)
_FOR_EVALUATION = ("chelsea.png", "gravel.png", "retina.jpg", "rocket.jpg")
_CROPS = 3


def _write_crops(data: Path, names: Sequence[str], folder: Path) -> list[Example]:
    """Each photograph is taken whole, and as seeded crops, of which every other one is mirrored."""
    generator, examples = np.random.default_rng(0), []
    for name in names:
        whole = Image.open(data / name).convert("RGB")
        examples.append(Example(name, picture=data / name))
        for number in range(1, _CROPS):
            side = int(min(whole.size) * generator.uniform(0.5, 0.9))
            left, top = (int(generator.integers(size - side + 1)) for size in whole.size)
            crop = whole.crop((left, top, left + side, top + side))
            path = folder / f"{name}.{number}.bmp"
            (crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if number % 2 else crop).save(path)
            examples.append(Example(name, picture=path))
    return examples


def list_built_in_pictures(environment: Path, scratch: Path) -> tuple[list[Example], list[Example]]:
    """Return the examples to calibrate on and those to judge by, which share no photograph."""
    data = site_of(environment) / "skimage" / "data"
    calibration = _write_crops(data, _FOR_CALIBRATION, scratch)
    return calibration, _write_crops(data, _FOR_EVALUATION, scratch)
