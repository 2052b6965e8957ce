"""This module finds the files that an entry reads, with no slow imports."""

import mmap
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from npu_assets.base import files
from npu_assets.base.errors import BuildError

LICENCES = ("LICEN[CS]E*", "[Ll]icen[cs]e*", "NOTICE*", "USE_POLICY*", "COPYING*")
NOTICES = ("README.md", *LICENCES)
TEMPLATE_FILES = (
    "chat_template.jinja",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)
SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *TEMPLATE_FILES,
)
SPEECH_FILES = ("vocab.json", "merges.txt")
"""A Whisper may have these in place of tokenizer.json."""
PROCESSOR_TEMPLATE = "chat_template.json"
VISION_FILES = ("preprocessor_config.json", "processor_config.json", PROCESSOR_TEMPLATE)
DESCRIPTIVE = (*SETTINGS, *NOTICES)
INDEX = "model.safetensors.index.json"
TORCH_WEIGHTS = ("pytorch_model.bin", "pytorch_model.bin.index.json")
WEIGHT_NAMES = ("model.safetensors", INDEX, *TORCH_WEIGHTS)
"""A checkpoint's weights are in the first of these that it has, or in the shards that it lists."""
NO_WEIGHTS = (
    "has neither model.safetensors nor pytorch_model.bin, and no index of their shards. Use a"
    " checkpoint that `save_pretrained` wrote."
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER = (ADAPTER_CONFIG, *ADAPTER_WEIGHTS)
WEIGHTS = ("model*.safetensors", INDEX, *ADAPTER)
GGUF = (
    "is GGUF, llama.cpp's quantised format. Use the float checkpoint that it was made from: the"
    " build quantises for itself."
)
_TRAINER_STEP = re.compile(r"checkpoint-([0-9]+)")
# A StringStringEntryProto whose key is "location", up to the tag of its value.
_LOCATION = b"\x0a\x08location\x12"


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """Return the folder's files that match any of the glob patterns, sorted."""
    found = (path for pattern in patterns for path in folder.glob(pattern))
    return sorted({path for path in found if path.is_file()})


def weight_files(folder: Path) -> list[Path]:
    """Return the one file of weights; or else the index, then the shards that it names."""
    paths = [folder / name for name in WEIGHT_NAMES]
    first = next(filter(Path.exists, paths), paths[0])
    if not is_index(first):
        return [first]
    if not isinstance(shards := files.read_json(first).get("weight_map"), dict):
        raise BuildError(f"{first} has no weight_map. Download the checkpoint again.")
    return [first, *(folder / name for name in sorted(set(map(str, shards.values()))))]


def is_index(weight_file: Path) -> bool:
    """Tell whether one of a checkpoint's weight files only lists the others."""
    return weight_file.suffix == ".json"


def require_weights(folder: Path) -> list[Path]:
    """Return a checkpoint's weight files, and refuse it if any is missing."""
    if not (found := weight_files(folder))[0].is_file():
        if ggufs := matching(folder, ["*.gguf"]):
            raise BuildError(f"{ggufs[0]} {GGUF}")
        raise BuildError(f"{folder} {NO_WEIGHTS}")
    for path in found:
        if not path.is_file():
            raise BuildError(f"The weight file {path} is missing. Download the checkpoint again.")
    return found


def find_saved_model(named: str, workdir: Path = Path()) -> str:
    """Return the last checkpoint of a Trainer's output folder that has no weights of its own.

    Any other folder, or a Hugging Face id, comes back as it is.
    """
    folder, names = workdir / named, (*WEIGHT_NAMES, *ADAPTER_WEIGHTS)
    if not folder.is_dir() or matching(folder, names):
        return named
    saved = {path.parent.name for path in matching(folder, (f"checkpoint-*/{n}" for n in names))}
    steps = {int(found[1]): name for name in saved if (found := _TRAINER_STEP.fullmatch(name))}
    return str(Path(named, steps[max(steps)])) if steps else named


def named_base(adapter: Path) -> str:
    """Return the base model that an adapter's folder names, which may be nothing."""
    return str(files.read_json(adapter / ADAPTER_CONFIG).get("base_model_name_or_path") or "")


def unknown_merge(checkpoint: str, base: str) -> str:
    """Word the refusal of weights that may or may not hold the adapter beside them."""
    return (
        f"{checkpoint} has both weights and an adapter for another model, '{base}'. Do the weights"
        " hold the adapter already? It must not be merged twice. Either way, you can name that base"
        f" as `checkpoint`, and {checkpoint} as `adapter`. In a folder of your own, you can instead"
        f" move {ADAPTER_CONFIG} and the adapter's weights out, and name their new folder as"
        " `adapter` only if they are not merged yet."
    )


def external_names(model: Path) -> list[str]:
    """List the external data files that an ONNX model seems to name within its folder."""
    if not model.stat().st_size:
        return []
    names = set()
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        at = 0
        while (at := data.find(_LOCATION, at)) >= 0:
            at += len(_LOCATION)
            first, second = data[at : at + 2].ljust(2, b"\0")
            start, size = (at + 1, first) if first < 128 else (at + 2, first - 128 + (second << 7))
            names.add(data[start : start + size].decode(errors="replace"))
    return sorted(filter(is_within, names))


def is_within(name: str) -> bool:
    """Return whether a name is a printable relative path that stays inside its folder."""
    path = PurePosixPath(name)
    return name.isprintable() and bool(path.parts) and not {"..", path.anchor} & {*path.parts}


def _visible_entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise BuildError(f"Cannot list {folder}: {error.strerror}. Correct that.") from error


def _files_below(start: Path, root: Path) -> Iterator[Path]:
    """Each folder is entered once, and a link back to a folder above it is not followed."""
    pending, entered = [start], set[Path]()
    while pending:
        path = pending.pop()
        if path.is_file():
            yield path
        elif path.is_dir():
            target = path.resolve()
            leads_back = any(p.resolve().is_relative_to(target) for p in (root, path.parent))
            if not leads_back and target not in entered:
                entered.add(target)
                pending += reversed(_visible_entries(path))
        elif path.is_symlink() and not path.exists():
            raise BuildError(
                f"{path} is a link to {path.readlink()}, which leads nowhere, so samples may be"
                " missing. Correct or remove it."
            )


def sample_files(folder: Path) -> list[Path]:
    """List the files below a folder, through links too, but not what file managers leave.

    Its subfolders are walked apart, since two inputs may link to the same samples.
    """
    entries = (path for path in _visible_entries(folder) if path.name != "__MACOSX")
    return [path for entry in entries for path in _files_below(entry, folder)]
