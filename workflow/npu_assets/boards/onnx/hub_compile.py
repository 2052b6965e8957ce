"""With `compiler: hub`, AI Hub compiles and links the prepared model."""

import re
from collections.abc import Sequence
from pathlib import Path

from google.protobuf.message import DecodeError

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.migrations import EarlierCompile
from npu_assets.base.seal import hash_files, read_seal
from npu_assets.boards.interface import BINARY, Prepared, check_fp16, read_prepared
from npu_assets.config.chips import Chip
from npu_assets.hub.client import Hub
from npu_assets.hub.journal import JOURNALS, Journal


def format_compile_options(about: Prepared) -> str:
    """Return the options of the compile job.

    AI Hub splits options on spaces and names on commas, so outputs get plain names.
    """
    model = about.model
    names = (re.sub(r"\W", "_", tensor.name, flags=re.ASCII) for tensor in model.outputs)
    options = ["--target_runtime qnn_dlc", f"--output_names {','.join(names)}"]
    tensors = (*model.inputs, *model.outputs)
    if any(tensor.scale for tensor in tensors):
        options.append("--quantize_io")
    if any(tensor.dtype.endswith("64") for tensor in tensors):
        options.append("--truncate_64bit_io")
    return " ".join(options)


def _stage_upload(prepared: Path, file: str, scratch: Path) -> Path:
    """Return the model's file, or a folder named *.onnx that holds only it and its weights."""
    if not (prepared / f"{file}.data").exists():
        return prepared / file
    folder = scratch / "model.onnx"
    folder.mkdir()
    for name in (file, f"{file}.data"):
        files.copy(prepared / name, folder / name)
    return folder


def _hash_files(prepared: Path) -> dict[str, str]:
    return {path.name: files.sha256(path) for path in prepared.glob("*.onnx*")}


def _is_same_model(first: Path, second: Path) -> bool:
    """Compare two prepared models, which different releases may have serialised differently."""
    first_hashes, second_hashes = _hash_files(first), _hash_files(second)
    if first_hashes == second_hashes:
        return True
    if first_hashes.keys() != second_hashes.keys():
        return False
    from npu_assets.boards.onnx.storage import digest_model  # slow to import

    name = min(first_hashes)  # the other file, if any, holds its weights
    try:
        return digest_model(first / name) == digest_model(second / name)
    except (BuildError, DecodeError):  # what an earlier build left may be damaged
        return False


def _is_whole(result: Path) -> bool:
    return (result / BINARY).is_file() and read_seal(result) in (None, hash_files(result))


def compile_model(
    *,
    prepared: Path,
    chip: Chip,
    options: str,
    name: str,
    earlier: Sequence[EarlierCompile] = (),
    output: Path,
) -> None:
    """Compile and link the model on AI Hub, and download its context binary.

    The journal goes by the model's bytes, so equal bytes are never submitted twice.

    `earlier` lists models that went there before, each with any journal of another name and any
    result.
    """
    content = _hash_files(prepared)
    journal = JOURNALS / f"compile-{files.digest([content, chip.hub_device, options])}.json"
    for model_before, journal_before, result in earlier:
        if _is_same_model(model_before, prepared):
            if journal_before and not journal.exists():
                files.write_json(journal, files.read_json(journal_before))
            if result and _is_whole(result):
                output.mkdir()
                files.link(result / BINARY, output / BINARY)
                return
    about = read_prepared(prepared)
    check_fp16(about.precision, chip)
    assert chip.hub_device
    hub, record = Hub(), Journal(journal)
    device = hub.find_device(chip.hub_device)
    model = str(_stage_upload(prepared, about.model.file, output.parent))
    wanted = f"{format_compile_options(about)} {options}".strip()
    job = hub.submit(
        record,
        "compile",
        f"{name} compile",
        lambda unique: hub.client.submit_compile_job(model, device, name=unique, options=wanted),
    )
    dlc = hub.find_target_model(hub.wait([job], record)[0])
    job = hub.submit(
        record,
        f"link {job.job_id}",
        f"{name} link",
        lambda unique: hub.client.submit_link_job([dlc], device, name=unique, options=options),
    )
    (linked,) = hub.wait([job], record)
    output.mkdir()
    hub.download(linked, output / BINARY)
