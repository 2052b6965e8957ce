"""A checkpoint's tokenizer or image processor is described for programs that have no PyTorch."""

import inspect
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from npu_assets.base.errors import BuildError
from npu_assets.encoders.pytorch import timm_resnets
from npu_assets.encoders.pytorch.job import PROBE_TEXTS, Job
from npu_assets.encoders.pytorch.loading import read_config_file
from npu_assets.encoders.tasks import DETECTOR_SIZE, PROCESSOR_FILES, TOKENIZER_FILES

_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_CONVNEXT_STRETCHES_FROM = 384


class Inputs(NamedTuple):
    """These say how a model's inputs are made, and give one example from its own processor."""

    settings: dict[str, Any]
    """The block `text` or `picture` of task.json."""
    probe: dict[str, Any]


def _choose_folder(job: Job, patterns: tuple[str, ...]) -> str:
    """The files of an adapter win over those of its base."""
    if job.adapter and any(any(Path(job.adapter).glob(pattern)) for pattern in patterns):
        return job.adapter
    return job.checkpoint


def find_first_position(model: Any) -> int:
    """Return the position of a text's first token. RoBERTa and its kin start after the pad id."""
    embeddings = getattr(model.base_model, "embeddings", None)
    pad_id = getattr(embeddings, "padding_idx", None)
    return 0 if pad_id is None else int(pad_id) + 1


def _choose_length(job: Job, model: Any, tokenizer: Any) -> int:
    positions = getattr(model.config, "max_position_embeddings", 0)
    limit = positions - find_first_position(model) if positions > 0 else tokenizer.model_max_length
    if not job.lengths:
        return int(min(job.default_length, limit, tokenizer.model_max_length))
    if max(job.lengths) > limit:
        raise BuildError(f"The model takes at most {limit} tokens. Lower context_length.")
    return max(job.lengths)


def describe_tokenizer(job: Job, model: Any) -> Inputs:
    """Write tokenizer.json, without any padding or truncation that training left in it."""
    folder = _choose_folder(job, TOKENIZER_FILES)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, config=model.config, trust_remote_code=False
    )
    if not tokenizer.is_fast:
        raise BuildError(
            f"{type(tokenizer).__name__} cannot be saved as tokenizer.json. Export the model to"
            " ONNX yourself, and build that with `source: onnx`."
        )
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.save(str(Path(job.output, "tokenizer.json")), pretty=False)
    length = _choose_length(job, model, tokenizer)
    texts = PROBE_TEXTS if job.task in ("reranking", "text-classification") else PROBE_TEXTS[:1]
    probe = tokenizer(
        *texts, truncation=True, max_length=length, return_attention_mask=True, return_tensors="pt"
    )
    taken = inspect.signature(model.forward).parameters
    names = [name for name in _TEXT_INPUTS if name in probe and name in taken]
    settings = {
        "inputs": names,
        "length": length,
        "pad_id": tokenizer.pad_token_id or 0,
        "truncation_side": tokenizer.truncation_side,
    }
    return Inputs(settings, {name: probe[name] for name in names})


def _load_image_processor(job: Job) -> Any:
    if settings := read_config_file(Path(job.checkpoint)).get("pretrained_cfg"):
        return timm_resnets.make_processor(settings)
    folder = _choose_folder(job, PROCESSOR_FILES)
    return AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)


def _fix_size(job: Job, processor: Any) -> None:
    """Stretch all pictures to one size, where the processor would give each its own."""
    size = processor.size
    if job.task == "object-detection":
        own = (size.height, size.width) if size.height else DETECTOR_SIZE
        height, width = job.image_size or own
        processor.size, processor.do_pad = type(size)(height=height, width=width), False


def _describe_resizing(processor: Any, height: int, width: int) -> dict[str, int]:
    size, share = processor.size, getattr(processor, "crop_pct", None) or 1
    is_convnext = type(processor).__name__.startswith("ConvNext")
    if is_convnext and size.shortest_edge >= _CONVNEXT_STRETCHES_FROM:
        return {"resized_height": height, "resized_width": width}
    if size.shortest_edge:
        return {"shortest_edge": int(size.shortest_edge / share)}
    return {"resized_height": size.height or height, "resized_width": size.width or width}


def describe_image_processor(job: Job) -> Inputs:
    """Describe the processor's geometry from its settings, and measure what it does to colours."""
    processor = _load_image_processor(job)
    _fix_size(job, processor)

    def process(picture: Image.Image) -> Any:
        return processor(picture, return_tensors="pt")["pixel_values"]

    probe = process(Image.open(job.probe_picture))
    if probe.ndim != 4 or probe.shape[1] != 3:
        raise BuildError(
            f"The model takes pixels of the shape {list(probe.shape)}, and not one RGB picture."
            " Export it to ONNX yourself, and build that with `source: onnx`."
        )
    height, width = probe.shape[2:]
    black, white, red = (
        process(Image.new("RGB", (width, height), colour))[0, :, height // 2, width // 2].double()
        for colour in ("black", "white", "red")
    )
    settings = {
        **_describe_resizing(processor, height, width),
        "resample": int(processor.resample),
        "height": height,
        "width": width,
        "channels": "bgr" if np.argmax((red - black).abs().numpy()) == 2 else "rgb",
        "scale": ((white - black) / 255).tolist(),
        "offset": black.tolist(),
    }
    return Inputs(settings, {"pixel_values": probe})
