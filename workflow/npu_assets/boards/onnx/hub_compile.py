"""With `compiler: hub`, AI Hub compiles and links the prepared model."""

import re
from collections.abc import Sequence
from pathlib import Path

from npu_assets.base import files
from npu_assets.base.migrations import EarlierCompile
from npu_assets.base.seal import hashes_of, read_seal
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


def _upload_form(prepared: Path, file: str, scratch: Path) -> Path:
    """External data travels in a folder named *.onnx, which may hold nothing else."""
    if not (prepared / f"{file}.data").exists():
        return prepared / file
    folder = scratch / "model.onnx"
    folder.mkdir()
    for name in (file, f"{file}.data"):
        files.copy(prepared / name, folder / name)
    return folder


def _content(prepared: Path) -> dict[str, str]:
    return {path.name: files.sha256(path) for path in prepared.glob("*.onnx*")}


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

    `earlier` lists models that went there before, each with any journal of another name and its
    result.
    """
    content = _content(prepared)
    journal = JOURNALS / f"compile-{files.digest([content, chip.hub_device, options])}.json"
    for model_before, journal_before, result in earlier:
        if _content(model_before) == content:
            if journal_before and not journal.exists():
                files.write_json(journal, files.read_json(journal_before))
            if (result / BINARY).is_file() and read_seal(result) in (None, hashes_of(result)):
                output.mkdir()
                files.link(result / BINARY, output / BINARY)
                return
    about = read_prepared(prepared)
    check_fp16(about.precision, chip)
    assert chip.hub_device
    hub, record = Hub(), Journal(journal)
    device = hub.device(chip.hub_device)
    model = str(_upload_form(prepared, about.model.file, output.parent))
    wanted = f"{format_compile_options(about)} {options}".strip()
    job = hub.submit(
        record,
        "compile",
        f"{name} compile",
        lambda unique: hub.client.submit_compile_job(model, device, name=unique, options=wanted),
    )
    dlc = hub.target(hub.wait([job], record)[0])
    job = hub.submit(
        record,
        f"link {job.job_id}",
        f"{name} link",
        lambda unique: hub.client.submit_link_job([dlc], device, name=unique, options=options),
    )
    (linked,) = hub.wait([job], record)
    output.mkdir()
    hub.download(linked, output / BINARY)
