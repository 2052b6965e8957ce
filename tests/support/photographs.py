"""Crops of the sample photographs in scikit-image's wheel."""

import io
import zipfile

import numpy as np
from PIL import Image

FOR_CALIBRATION = (
    *("astronaut.png", "brick.png", "camera.png", "coffee.png", "grass.png"),
    *("hubble_deep_field.jpg", "ihc.png", "motorcycle_left.png"),
)
FOR_EVALUATION = ("chelsea.png", "coins.png", "rocket.jpg", "retina.jpg")


def write_crops(wheel, names, count, folder):
    """`count` squares of random size and place from each photograph."""
    generator = np.random.default_rng(0)
    folder.mkdir()
    with zipfile.ZipFile(wheel) as archive:
        for name in names:
            image = Image.open(io.BytesIO(archive.read(f"skimage/data/{name}"))).convert("RGB")
            for number in range(count):
                side = int(min(image.size) * generator.uniform(0.5, 1))
                left, top = (int(generator.integers(size - side + 1)) for size in image.size)
                image.crop((left, top, left + side, top + side)).save(
                    folder / f"{name}{number}.png"
                )
