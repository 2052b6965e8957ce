"""A twin's or a bundle's tower turns tiles into the decoder's rows."""

import platform
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.ort_messages import format_ort_error
from npu_assets.qnn.tensor_names import TOWER_CHAIN, VISION_SETTINGS
from npu_assets.runtimes.chains import make_twin_options
from npu_assets.vision.prompts import digest_tile
from npu_assets.vision.tensor_names import PIXELS
from npu_runner.picture_input import Pixels
from npu_runner.sessions import qnn

Rows = NDArray[np.uint16]

_KEPT_TILES = 64


class TowerSession:
    """This keeps the rows of recent tiles, since every turn of a chat asks for them again."""

    def __init__(self, folder: Path, threads: int = 0) -> None:
        """Load the tower. A twin takes `threads`, or by default every core."""
        self.settings = files.read_json(folder / VISION_SETTINGS)
        if (given := self.settings.get("provider_options")) is None:
            options = make_twin_options(threads)
        else:
            options = qnn.make_session_options(given, emulator=platform.machine() == "x86_64")
        try:
            self._session = onnxruntime.InferenceSession(folder / f"{TOWER_CHAIN}.onnx", options)
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base
            raise BuildError(
                f"The tower of {folder} does not load: {format_ort_error(error)}."
            ) from error
        self._recent: OrderedDict[str, Rows] = OrderedDict()

    def _run_tile(self, tile: Pixels) -> Rows:
        key = digest_tile(tile)
        if key not in self._recent:
            [self._recent[key]] = self._session.run(None, {PIXELS: tile})
        self._recent.move_to_end(key)
        if len(self._recent) > _KEPT_TILES:
            self._recent.popitem(last=False)
        return self._recent[key]

    def run(self, tiles: Sequence[Pixels]) -> Rows:
        """Return the rows of all tiles, end to end."""
        none = np.empty((0, self._session.get_outputs()[0].shape[1]), np.uint16)
        return np.concatenate([none, *map(self._run_tile, tiles)])
