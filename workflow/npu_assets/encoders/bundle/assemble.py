"""These steps add task.json, the tokenizer and a program to an ONNX bundle, or make a twin."""

from itertools import zip_longest
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.boards import packing
from npu_assets.boards.interface import BINARY, METADATA, PREPARED, parse_contents, read_prepared
from npu_assets.boards.onnx.assemble import wrap_whole
from npu_assets.boards.ranges import RANGES
from npu_assets.bundle.card import read_licence, render
from npu_assets.bundle.manifest import Manifest, NetworkRecord, read_manifest, write_manifest
from npu_assets.bundle.task_file import TASK_FILE
from npu_assets.config.chips import Chip
from npu_assets.config.model_files import LICENCES, matching
from npu_assets.encoders.export import TOOLS
from npu_assets.encoders.tasks import TASKS
from npu_assets.qnn.metadata import read_metadata
from npu_runner.encoder import model as program
from npu_runner.encoder.pooling import DENSE_WEIGHTS
from npu_runner.encoder.text import TOKENIZER


def _copy_folder(source: Path, target: Path, *, without: tuple[str, ...] = ()) -> None:
    """Only binaries are linked, since ONNX refuses external data that has a second hard link."""
    target.mkdir()
    for path in files.members(source):
        if path.name not in without:
            (files.link if path.suffix == ".bin" else files.copy)(path, target / path.name)


def _add_program(
    folder: Path,
    exported: Path,
    checkpoint: Path,
    settings: dict[str, Any],
    manifest: Manifest | None,
    **values: object,
) -> None:
    """Write task.json and what it names, predict.py with its package, and the README."""
    files.write_json(folder / TASK_FILE, settings)
    for path in (*matching(exported, (TOKENIZER, DENSE_WEIGHTS)), *matching(checkpoint, LICENCES)):
        files.remove(folder / path.name)
        files.copy(path, folder / path.name)
    (folder / "encoder").mkdir()
    for path in Path(program.__file__).parent.glob("*.py"):
        files.copy(path, folder / "encoder" / path.name)
    values |= {"task": settings, "title": TASKS[settings["task"]].title}
    for name in ("predict.py", "README.md"):
        template = Path(__file__).with_suffix(f".{name}.j2")
        render(template, folder, manifest, licence=read_licence(checkpoint), **values)


def _add_length(
    folder: Path, prepared: Path, compiled: Path | None, chip: Chip, manifest: Manifest
) -> dict[str, Any]:
    """Wrap the graph of a shorter length. Unless it is `compiled` apart, model.bin holds it."""
    interface = read_prepared(prepared).model
    length = interface.inputs[0].shape[1]
    binary = f"model_{length}.bin" if compiled else BINARY
    if compiled:
        files.link(compiled / BINARY, folder.with_name(binary))
        packing.add_binary(folder, folder.with_name(binary), chip)
    metadata = read_metadata((folder / binary).with_suffix(".json"))
    path = folder / f"model_ctx_{length}.onnx"
    wrap_whole(metadata, binary, interface, True, path)
    graph = packing.describe_graph(binary, metadata, interface.find_graph(metadata).name)
    manifest.networks.append(NetworkRecord(name=f"model_{length}", phases={"inference": [graph]}))
    return {"file": path.name, "length": length}


def assemble(
    *,
    bundle: Path,
    exported: Path,
    checkpoint: Path,
    shorter: list[Path],
    compiled: list[Path],
    chip: Chip,
    provider_options: dict[str, str],
    output: Path,
) -> None:
    """Complete the ONNX bundle of the longest length.

    `shorter` has the prepared models of the other lengths, and `compiled` their own binaries, if
    they share no weights.
    """
    _copy_folder(bundle, output)
    manifest, settings = read_manifest(bundle), files.read_json(exported / TASK_FILE)
    contents, longest = parse_contents(manifest), settings["portable"]["length"]
    pairs = zip_longest(shorter, compiled)
    graphs = [_add_length(output, prepared, own, chip, manifest) for prepared, own in pairs]
    settings["portable"]["file"] = contents.portable.file
    settings["compiled"] = [*graphs, {"file": contents.compiled.file, "length": longest}]
    settings["shares_weights"] = bool(shorter) and not compiled
    settings["provider_options"] = provider_options
    manifest.tools = files.read_json(exported / TOOLS) | manifest.tools
    if longest:
        lengths = [graph["length"] for graph in settings["compiled"]]
        manifest.settings["context_length"] = lengths if shorter else longest
    card = (bundle / "README.md").read_text("utf-8").partition("\n")[2]
    _add_program(output, exported, checkpoint, settings, manifest, name=manifest.name, card=card)
    write_manifest(output, manifest)


def write_twin(
    *, prepared: Path, exported: Path, checkpoint: Path, name: str, output: Path
) -> None:
    """Write the portable model of the longest length, with the same program as the bundle's."""
    _copy_folder(prepared, output, without=(PREPARED, METADATA, RANGES))
    settings, about = files.read_json(exported / TASK_FILE), read_prepared(prepared)
    settings["portable"]["file"] = about.model.file
    _add_program(output, exported, checkpoint, settings, None, name=name, precision=about.precision)
