"""The export step writes an encoder as ONNX, with task.json and all that this file names."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.resources import PACKAGE
from npu_assets.base.tools import run_tool
from npu_assets.bundle.task_file import TASK_FILE
from npu_assets.config.model_files import ADAPTER_CONFIG
from npu_assets.encoders.pytorch import job as jobs
from npu_assets.encoders.refusals import BY_HAND, refuse_unsupported
from npu_assets.encoders.sentence_modules import (
    SENTENCE_TASKS,
    SentenceModules,
    read_sentence_modules,
)
from npu_assets.encoders.tasks import MAX_DEFAULT_LENGTH
from npu_assets.encoders.torch_environment import read_torch_versions
from npu_assets.encoders.weights import convert_adapter, convert_checkpoint
from npu_assets.fetch.environments import python_of
from npu_runner.encoder.model import Encoder
from npu_runner.encoder.pictures import preprocess
from npu_runner.encoder.pooling import DENSE_WEIGHTS

TOOLS = "tools.json"
"""This file has the versions of the packages that made the export."""

_MAX_ERROR = 1e-3  # of a tensor's largest value
# Our package comes last on the path, so that none of the workflow's libraries hides PyTorch's.
_START = (
    f"import sys; sys.path.append(sys.argv[1]); import {jobs.__name__} as job;"
    " job.run_job(sys.argv[2])"
)


def _draw_probe_picture() -> Image.Image:
    """It is neither square nor smooth, so that any other resizing or cropping shows."""
    pixels = np.random.default_rng(0).integers(0, 256, (23, 31, 3), np.uint8)
    return Image.fromarray(pixels).resize((517, 383), Image.Resampling.NEAREST)


def _run_job(python: Path, job: jobs.Job) -> None:
    scratch = Path(job.scratch)
    command = [str(python), "-E", "-c", _START, str(PACKAGE.parent), json.dumps(job._asdict())]
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = run_tool(command, "Correct torch_python.", env=variables, cwd=scratch)
    if (scratch / jobs.REFUSAL).exists():
        raise BuildError((scratch / jobs.REFUSAL).read_text("utf-8"))
    if done.status:
        raise BuildError(
            f"The export {done.ending}. If the checkpoint's files are whole, PyTorch cannot export"
            f" this model as it stands. {BY_HAND}{done.last_words}"
        )


def _is_close(found: Any, wanted: Any) -> bool:
    tolerance = _MAX_ERROR * np.abs(wanted).max()
    return found.shape == wanted.shape and bool(np.allclose(found, wanted, 0, tolerance))


def _hold_to_transformers(folder: Path, probe: Path) -> None:
    """Our preprocessing, padding and graph must give what the checkpoint's own classes gave."""
    encoder = Encoder(folder)
    first_input, *others = np.load(probe).values()
    if "picture" in encoder.settings:
        pixels = preprocess(_draw_probe_picture(), encoder.settings["picture"])
        is_same_input = _is_close(pixels[0], first_input)
        outputs = encoder.run_pixels(pixels)
    else:
        is_pair = encoder.task in ("reranking", "text-classification")
        tokens = encoder.tokenize(jobs.PROBE_TEXTS if is_pair else jobs.PROBE_TEXTS[:1])
        is_same_input = tokens.encoding.ids == first_input.tolist()
        outputs = [encoder.run_tokens(tokens)]
    if not is_same_input:
        raise BuildError(f"A bundle cannot prepare inputs as this checkpoint does. {BY_HAND}")
    if not all(map(_is_close, outputs, others[-len(outputs) :])):
        raise BuildError(
            "At a fixed shape, the exported model does not give the results of `transformers`."
            f" {BY_HAND}"
        )


def add_sentence_modules(settings: dict[str, Any], found: SentenceModules, folder: Path) -> None:
    """Write task.json with what sentence-transformers adds to `settings`, and any dense weights."""
    settings["text"] |= {"prompt": found.prompt, "lower_case": found.lower_case}
    if found.named_prompts:
        settings["text"]["named_prompts"] = found.named_prompts
    if found.modules:
        settings["modules"] = found.modules
    if found.activation:
        settings["activation"] = found.activation
    files.write_json(folder / TASK_FILE, settings)
    if found.dense_weights:
        np.savez(folder / DENSE_WEIGHTS, allow_pickle=False, **found.dense_weights)


def export(
    *,
    checkpoint: Path,
    adapter: Path | None = None,
    environment: Path | None = None,
    python: Path | None = None,
    task: str,
    lengths: Sequence[int],
    image_size: Sequence[int] | None = None,
    output: Path,
) -> None:
    """Export with the locked `environment`, or else with the user's `python`."""
    scratch = output.parent.absolute()
    python = python_of(environment) if environment else python
    assert python
    if not adapter and (checkpoint / ADAPTER_CONFIG).exists():
        adapter = checkpoint
    refuse_unsupported("The checkpoint", checkpoint, adapter, task, lengths)
    sentence = read_sentence_modules(checkpoint, adapter, task) if task in SENTENCE_TASKS else None
    own_length = sentence.max_length if sentence else None
    job = jobs.Job(
        task=task,
        checkpoint=str(convert_checkpoint(checkpoint, scratch).absolute()),
        adapter=str(convert_adapter(adapter, scratch).absolute()) if adapter else None,
        lengths=list(lengths),
        default_length=min(own_length or MAX_DEFAULT_LENGTH, MAX_DEFAULT_LENGTH),
        image_size=list(image_size) if image_size else None,
        probe_picture=str(scratch / "probe.png"),
        scratch=str(scratch),
        output=str(output.absolute()),
    )
    output.mkdir()
    _draw_probe_picture().save(job.probe_picture)
    _run_job(python, job)
    settings = {"format_version": 1, "task": task, **files.read_json(scratch / jobs.FACTS)}
    settings["portable"] = {"file": jobs.MODEL, "length": settings.get("text", {}).get("length")}
    files.write_json(output / TASK_FILE, settings)
    _hold_to_transformers(output, scratch / jobs.PROBE)
    if sentence:
        add_sentence_modules(settings, sentence, output)
    files.write_json(output / TOOLS, read_torch_versions(python, with_peft=bool(adapter)))
