"""These structure checks cover a Whisper's binaries, their links, and GenAI's files."""

from collections.abc import Iterator
from pathlib import Path

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.bundle.manifest import Manifest
from npu_assets.bundle.results import Check, judge
from npu_assets.qnn.binary_checks import (
    LEVEL,
    check_binaries,
    check_memory,
    find_wrapper_faults,
    read_back,
)
from npu_assets.qnn.metadata import Tensor
from npu_assets.qnn.readback import Binaries
from npu_assets.runtimes.chains import find_link_faults
from npu_assets.speech import tensor_names as names
from npu_assets.speech.folder import CONFIG


def _find_cache_faults(tensors: dict[str, Tensor], layers: int) -> Iterator[str]:
    for layer in range(layers):
        for kind in names.KINDS:
            past, new = (tensors.get(n(kind, layer)) for n in (names.name_past, names.name_new))
            if not (past and new):
                yield f"No graph carries the {kind}s of layer {layer}."
            elif past.encoding != new.encoding:
                yield f"{new.name} is {new.encoding}, but {past.name} is {past.encoding}."


def _find_wrapper_faults(bundle: Path, wrappers: list[str], binaries: Binaries) -> Iterator[str]:
    for name in wrappers:
        if Path(name).name == name and (bundle / name).is_file():
            yield from find_wrapper_faults(bundle / name, binaries)
        else:
            yield f"{CONFIG} refers to '{name}', which is not the bare name of a file here."


def check_speech_structure(
    bundle: Path, manifest: Manifest, max_memory_mb: int | None, sdk: Path | None
) -> Iterator[Check]:
    """Check a Whisper's binaries, the tensors that they share, its wrappers, and its memory."""
    binaries = read_back(bundle, (name for name in manifest.files if name.endswith(".bin")), sdk)
    yield from check_binaries(bundle, manifest, binaries)
    try:
        model = files.read_json(bundle / CONFIG)["model"]
        wrappers = [model[side]["filename"] for side in (names.ENCODER, names.DECODER)]
        layers = model["decoder"]["num_hidden_layers"]
    except (LookupError, TypeError) as error:
        raise BuildError(f"{CONFIG} is damaged ({error!r}).") from error
    graphs = [graph for binary in binaries.values() for graph in binary.graphs]
    tensors = {
        tensor.name: tensor for graph in graphs for tensor in (*graph.inputs, *graph.outputs)
    }
    faults = [*find_link_faults(binaries), *_find_cache_faults(tensors, layers)]
    yield judge("links", LEVEL, faults, "The parts, and both caches, agree in type and encoding.")
    faults = list(_find_wrapper_faults(bundle, wrappers, binaries))
    yield judge("wrappers", LEVEL, faults, "Both wrappers load, and name their binaries' graphs.")
    caches = (t.nbytes for name, t in tensors.items() if name.startswith(("past_", "cross_")))
    yield check_memory(bundle, manifest, binaries, sum(caches), max_memory_mb)
