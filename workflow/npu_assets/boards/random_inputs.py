"""This module makes random inputs for a model that comes with no samples."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from npu_assets.boards.images import list_image_layouts
from npu_assets.boards.interface import Array
from npu_assets.boards.ranges import Range
from npu_assets.boards.samples import Sample
from npu_assets.qnn.metadata import Tensor

UNIT: Range = (0.0, 1.0)
NORMALISED: Range = (-2.5, 2.5)
PIXELS: Range = (0.0, 255.0)
# Parts of a range. Even noise averages out in a model, where a bright or a dark picture does not.
_EXPOSURES = (UNIT, (0.7, 1.0), (0.0, 0.5))
_MOST_INPUTS_VARIED = 4
_PIXEL_TYPES = ("int16", "uint16", "int32")


def _is_float(tensor: Tensor) -> bool:
    return np.dtype(tensor.dtype).kind == "f"


def _draw(generator: np.random.Generator, tensor: Tensor, span: Range, exposure: Range) -> Array:
    """Draw values for one input.

    Floats lie in `span`, and bytes and quantised types fill their type. Other integers are 0 or 1,
    as ids and masks can be, unless they are shaped like a picture.
    """
    dtype = np.dtype(tensor.dtype)
    if _is_float(tensor):
        shares = generator.uniform(*exposure, tensor.shape)
        return np.asarray(span[0] + shares * (span[1] - span[0]), dtype)
    if tensor.scale is None and dtype != np.uint8:
        is_picture = dtype.name in _PIXEL_TYPES and list_image_layouts(tensor.shape)
        return np.asarray(generator.integers(0, 256 if is_picture else 2, tensor.shape), dtype)
    limits = np.iinfo(tensor.dtype)
    return np.asarray(generator.integers(limits.min, limits.max + 1, tensor.shape), dtype)


def draw_samples(
    inputs: Sequence[Tensor], count: int, spans: Sequence[Range] = ()
) -> Iterator[Sample]:
    """Yield even noise, with each float input in its span, or else from 0 to 1."""
    generator = np.random.default_rng(0)
    pairs = list(zip(inputs, spans or [UNIT] * len(inputs), strict=True))
    for _ in range(count):
        yield [_draw(generator, tensor, span, UNIT) for tensor, span in pairs]


def _list_usual_ranges(inputs: Sequence[Tensor]) -> dict[str, list[Range]]:
    """Give all float inputs each usual range, and then each one alone the range of pixels."""
    floats = list(filter(_is_float, inputs))
    if not floats:
        return {"": [UNIT] * len(inputs)}
    names = {
        UNIT: "inputs of 0 to 1",
        NORMALISED: "normalised inputs",
        PIXELS: "inputs of 0 to 255",
    }
    spans = {name: [span] * len(inputs) for span, name in names.items()}
    if len(floats) > 1:
        floats.sort(key=lambda tensor: -math.prod(tensor.shape))
        for image in floats[:_MOST_INPUTS_VARIED]:
            own = [PIXELS if tensor is image else UNIT for tensor in inputs]
            spans[f"0 to 255 in '{image.name}' alone"] = own
    return spans


def draw_in_usual_ranges(inputs: Sequence[Tensor], count: int) -> Iterator[tuple[str, Sample]]:
    """Yield about `count` samples, and at least one for each range, with that range's name."""
    generator, usual = np.random.default_rng(0), _list_usual_ranges(inputs)
    for name, spans in usual.items():
        for number in range(math.ceil(count / len(usual))):
            exposure = _EXPOSURES[number % len(_EXPOSURES)]
            pairs = zip(inputs, spans, strict=True)
            yield name, [_draw(generator, tensor, span, exposure) for tensor, span in pairs]
