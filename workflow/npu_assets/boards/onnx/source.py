"""This module loads a user's ONNX model, for the reference and for the quantiser."""

from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from npu_assets.boards.interface import Interface
from npu_assets.boards.onnx import float_types, model_file, static_shapes, storage, versions
from npu_assets.boards.onnx.cpu import open_cpu_session, run_session
from npu_assets.boards.onnx.masks import FLOAT_FLOOR, Masks
from npu_assets.boards.onnx.packed_weights import unpack_weights
from npu_assets.boards.random_inputs import draw_samples
from npu_assets.boards.samples import Samples
from npu_assets.config.boards import Preprocessing, Shapes


class LoadedModel(NamedTuple):
    """This is a loaded model with static shapes, and what must be restored from its file later."""

    model: ir.Model
    interface: Interface
    io_types: dict[str, str]
    """These are the types that float32 inputs and outputs had in the user's file."""
    has_external_data: bool
    """This says whether the file has external data."""
    metadata: onnx.ModelProto
    """This is the file's own metadata, which rewriting and quantising would lose."""
    masks: Masks | None = None
    """Only a simplified float model has these."""


class Source(NamedTuple):
    """A source names a user's ONNX file and says how to make its shapes static."""

    file: str
    shapes: Shapes
    samples: Path | None = None
    """The first sample shows the outputs' shapes, since an input may give a size."""
    preprocessing: Preprocessing | None = None
    keeps_half: bool = False
    """A model that is to run as fp16 may have float16 tensors."""

    def load(self, folder: Path, scratch: Path) -> tuple[LoadedModel, Any]:
        """Load the model with static shapes, and open a session on it.

        Its large weights stay in `scratch`.
        """
        model, has_external_data, metadata = model_file.read_model(folder / self.file)
        static_shapes.fix_inputs(model, self.shapes)
        dtypes: list[ir.DataType] = list(float_types.UNUSUAL)
        if not (self.keeps_half or model_file.is_quantized(model)):
            dtypes.append(ir.DataType.FLOAT16)
        io_types = float_types.convert_to_float32(model, dtypes)
        path = scratch / "static.onnx"
        storage.save_model(model, path, external_data=True)
        model = versions.make_loadable(storage.open_model(path), self.file)
        storage.free_dropped_copies(model)
        inputs = model_file.describe_inputs(model)
        storage.save_model(model, path)
        session = open_cpu_session(path)
        given = Samples(self.samples, inputs, self.preprocessing) if self.samples else None
        first = next(iter(given or draw_samples(inputs, 1)))
        static_shapes.fix_outputs(model, run_session(session, first, is_random=not given))
        interface = model_file.describe_interface(model, self.file)
        return LoadedModel(model, interface, io_types, has_external_data, metadata), session

    def load_simplified(self, folder: Path, scratch: Path) -> LoadedModel:
        """Load the model, attach its weights in `scratch`, and simplify it unless it is QDQ."""
        opened = self.load(folder, scratch)[0]
        model = opened.model
        if model_file.is_quantized(model):
            storage.attach_weights(model, scratch)
            return opened
        from npu_assets.boards.onnx import simplify  # slow to import

        if not self.keeps_half:
            unpack_weights(model, scratch)
        model = simplify.simplify_model(model, scratch)
        storage.attach_weights(model, scratch)
        simplify.rewrite_for_npu(model)
        masks = Masks(model)
        masks.set_floor(model, FLOAT_FLOOR)
        return opened._replace(model=model, masks=masks)
