"""This module loads a user's ONNX model, for the reference and for the quantiser."""

from pathlib import Path
from typing import Any, NamedTuple

import onnx

from npu_assets.boards.interface import Interface
from npu_assets.boards.onnx import float_types, model_file, packed_weights, versions
from npu_assets.boards.onnx.masks import FLOAT_FLOOR, Masks
from npu_assets.boards.onnx.metadata import extract_metadata
from npu_assets.boards.random_inputs import draw_samples
from npu_assets.boards.samples import Samples
from npu_assets.config.boards import Preprocessing, Shapes


class LoadedModel(NamedTuple):
    """This is a loaded model with static shapes, and what must be restored from its file later."""

    model: onnx.ModelProto
    interface: Interface
    ends: dict[str, str]
    """The types that float32 inputs and outputs have in the user's file, where they differ."""
    was_apart: bool
    """Whether the file has external data."""
    metadata: onnx.ModelProto
    """The file's own, which rewriting and quantising would lose."""
    masks: Masks | None = None
    """Set in a simplified float model."""


class Source(NamedTuple):
    """A source names a user's ONNX file and says how to make its shapes static."""

    file: str
    shapes: Shapes
    samples: Path | None = None
    """The first of them shows the outputs' shapes, since an input may give a size."""
    preprocessing: Preprocessing | None = None
    keeps_half: bool = False
    """A model that is to run as fp16 may have float16 tensors."""

    def load(self, folder: Path, scratch: Path) -> tuple[LoadedModel, Any]:
        """Load the model with static shapes, and open a session on it.

        Its large weights stay in `scratch`.
        """
        model, was_apart = model_file.read_model(folder / self.file)
        metadata = extract_metadata(model)
        model_file.fix_inputs(model, self.shapes)
        keeps_half = self.keeps_half or model_file.is_quantized(model)
        kinds: list[int] = list(float_types.UNUSUAL)
        if not keeps_half:
            kinds.append(onnx.TensorProto.FLOAT16)
        ends = float_types.to_float32(model, kinds)
        path = scratch / "static.onnx"
        model_file.save_model(model, path, apart=True)
        model = versions.make_loadable(onnx.load(path, load_external_data=False), self.file)
        inputs = model_file.input_tensors(model)
        path.write_bytes(model.SerializeToString())
        session = model_file.cpu_session(path)
        given = Samples(self.samples, inputs, self.preprocessing) if self.samples else None
        first = next(iter(given or draw_samples(inputs, 1)))
        model_file.fix_outputs(model, model_file.run(session, first, is_made_up=not given))
        interface = model_file.interface_of(model, self.file)
        return LoadedModel(model, interface, ends, was_apart, metadata), session

    def load_simplified(self, folder: Path, scratch: Path) -> LoadedModel:
        """Load the model with all its weights, and simplify it unless it is already quantised."""
        opened = self.load(folder, scratch)[0]
        model = opened.model
        if model_file.is_quantized(model):
            model_file.load_weights(model, scratch)
            return opened
        from npu_assets.boards.onnx import simplify  # slow to import

        if not self.keeps_half:
            packed_weights.unpack(model, scratch)
        model = simplify.simplify_model(model, scratch)
        model_file.load_weights(model, scratch)
        masks = Masks(model)
        masks.set_floor(model, FLOAT_FLOOR)
        return opened._replace(model=model, masks=masks)
