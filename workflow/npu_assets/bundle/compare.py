"""Explaining how two bundles, or two twins, differ."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.bundle.manifest import MANIFEST, read_manifest

_MAX_DETAILS = 6
_MAX_VALUE_CHARACTERS = 70
_CHUNK_BYTES = 16 << 20
_ABSENT = object()


def _format_value(value: Any) -> str:
    text = "(absent)" if value is _ABSENT else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_CHARACTERS else f"{text[:_MAX_VALUE_CHARACTERS]}..."


def diff_values(a: Any, b: Any, place: str = "") -> Iterator[str]:
    """Yield a line for each leaf in which two JSON values differ."""
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        a, b = dict(enumerate(a)), dict(enumerate(b))
    if isinstance(a, dict) and isinstance(b, dict):
        for key in {**a, **b}:
            inner = f"{place}.{key}" if place else str(key)
            yield from diff_values(a.get(key, _ABSENT), b.get(key, _ABSENT), inner)
    elif a != b:
        yield f"{place}: {_format_value(a)} -> {_format_value(b)}"


def _outline_model(path: Path) -> dict[str, Any]:
    """Return an ONNX model as JSON, with digests in the place of bulk."""
    graph = onnx.load(path, load_external_data=False).graph

    def constant(tensor: onnx.TensorProto) -> Any:
        small = not tensor.dims and not tensor.external_data
        content = tensor.SerializeToString().hex()
        return onnx.numpy_helper.to_array(tensor).item() if small else files.digest(content)

    return {
        "input": {v.name: onnx.helper.printable_type(v.type) for v in graph.input},
        "constant": {tensor.name: constant(tensor) for tensor in graph.initializer},
        "node": {node.name: files.digest(node.SerializeToString().hex()) for node in graph.node},
    }


def _describe_byte_changes(a: Path, b: Path) -> str:
    sizes = a.stat().st_size, b.stat().st_size
    if sizes[0] != sizes[1]:
        return f"{sizes[0]:,} -> {sizes[1]:,} bytes"
    count = 0
    with a.open("rb") as left, b.open("rb") as right:
        while chunk := left.read(_CHUNK_BYTES):
            other = np.frombuffer(right.read(_CHUNK_BYTES), np.uint8)
            count += int(np.count_nonzero(np.frombuffer(chunk, np.uint8) != other))
    return f"{count:,} of {sizes[0]:,} bytes differ"


def _list_details(a: Path, b: Path) -> list[str]:
    try:
        if a.suffix == ".json":
            return list(diff_values(files.read_json(a), files.read_json(b)))
        if a.suffix == ".onnx":
            return list(diff_values(_outline_model(a), _outline_model(b)))
    except (BuildError, DecodeError, TypeError):
        return ["one of the two cannot be read"]
    return []


def _hash_files(folder: Path) -> dict[str, str]:
    return {str(path.relative_to(folder)): files.sha256(path) for path in files.members(folder)}


def _list_causes(folders: tuple[Path, Path], hashes: tuple[dict[str, str], ...]) -> list[str]:
    manifests = [read_manifest(folder) for folder in folders]
    first, second = (manifest.model_dump(exclude={"files"}) for manifest in manifests)
    causes = list(diff_values(first, second))
    for folder, manifest, found in zip(folders, manifests, hashes, strict=True):
        recorded = {name: record.sha256 for name, record in manifest.files.items()}
        edited = sorted(n for n in recorded | found if recorded.get(n) != found.get(n))
        causes += [f"{folder / n} is not as its manifest says" for n in edited if n != MANIFEST]
    unexplained = "none recorded: source, settings and tools are equal; suspect the code or host"
    return ["Causes", *(f"  {cause}" for cause in causes or [unexplained])]


def is_twin(folder: Path) -> bool:
    """Tell whether a folder is a twin: it has GenAI's config and CPU weights, and no manifest."""
    has_files = (folder / "genai_config.json").is_file() and any(folder.glob("weights_*.data"))
    return has_files and not (folder / MANIFEST).exists()


def list_differences(a: Path, b: Path) -> list[str]:
    """Return lines that explain how two folders differ, or none if they are equal.

    The causes come first, from the manifests, which twins lack. Each differing file follows.
    """
    for folder in (a, b):
        if not is_twin(folder):
            read_manifest(folder)  # it refuses a folder that is no bundle
    if is_twin(a) != is_twin(b):
        twin, bundle = (a, b) if is_twin(a) else (b, a)
        raise BuildError(f"{twin} is a twin, and {bundle} a bundle. Name two of a kind.")
    hashes = _hash_files(a), _hash_files(b)
    if hashes[0] == hashes[1]:
        return []
    lines = [*([] if is_twin(a) else _list_causes((a, b), hashes)), "Files"]
    for name in sorted(hashes[0] | hashes[1]):
        if name not in hashes[0] or name not in hashes[1]:
            lines.append(f"  {name}: only in {a if name in hashes[0] else b}")
        elif hashes[0][name] != hashes[1][name]:
            lines.append(f"  {name}: {_describe_byte_changes(a / name, b / name)}")
            details = _list_details(a / name, b / name) if name != MANIFEST else []
            lines += [f"    {detail}" for detail in details[:_MAX_DETAILS]]
            if len(details) > _MAX_DETAILS:
                lines.append(f"    and {len(details) - _MAX_DETAILS} more")
    return lines
