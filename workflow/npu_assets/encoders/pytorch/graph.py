"""A loaded model is exported to ONNX, with what `transformers` itself makes of one input."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from npu_assets.base.errors import BuildError
from npu_assets.encoders.pytorch import processors
from npu_assets.encoders.pytorch.job import FACTS, LENGTH_AXIS, MODEL, PROBE, Job
from npu_assets.encoders.pytorch.loading import load_model
from npu_assets.encoders.tasks import TASKS

_OPSET = 20  # the first with Gelu


def _pool_picture(model: Any, result: Any) -> Any:
    """Take the model's own pooling, or else its class token, or else the mean over the picture."""
    if (pooled := result.get("pooler_output")) is not None:
        return pooled.flatten(1)
    states = result.last_hidden_state
    if states.ndim == 4:  # a feature map, with its channels first
        return states.mean((2, 3))
    has_class_token = any("cls_token" in name for name, _ in model.named_parameters())
    return states[:, 0] if has_class_token else states.mean(1)


def _run_model(model: Any, inputs: dict[str, Any], task: str) -> tuple[Any, ...]:
    """Return only the task's outputs."""
    result = model(**inputs)
    if task == "image-features":
        return (_pool_picture(model, result),)
    if missing := [name for name in TASKS[task].outputs if name not in result]:
        raise BuildError(
            f"The model gives no {missing[0]}. Export it to ONNX yourself, and build that with"
            " `source: onnx`."
        )
    return tuple(result[name] for name in TASKS[task].outputs)


class _Graph(torch.nn.Module):  # type: ignore[misc]
    """This takes the named inputs in order, and gives only the task's outputs."""

    def __init__(self, model: Any, names: list[str], task: str) -> None:
        super().__init__()
        self.model, self.names, self.task = model, names, task

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        given = dict(zip(self.names, inputs, strict=True))
        if "input_ids" in given and (first := processors.find_first_position(self.model)):
            # The model would count its tokens with an integer CumSum. All padding is on the right.
            given["position_ids"] = torch.arange(first, first + inputs[0].shape[1])[None]
        return _run_model(self.model, given, self.task)


def _choose_activation(config: Any, task: str) -> str:
    """Choose as the pipelines of `transformers` do."""
    if task == "token-classification":
        return "softmax"
    if config.problem_type == "regression":
        return "none"
    is_multi_label = config.problem_type == "multi_label_classification"
    return "sigmoid" if is_multi_label or config.num_labels == 1 else "softmax"


def _describe_head(config: Any, task: str) -> dict[str, Any]:
    if "logits" not in TASKS[task].outputs:
        return {}
    if task == "reranking" and config.num_labels != 1:
        raise BuildError(
            f"A reranker has one label, not {config.num_labels}. Set `task: text-classification`."
        )
    labels = [str(config.id2label.get(n, f"LABEL_{n}")) for n in range(config.num_labels)]
    if task == "object-detection":
        return {"labels": labels}
    return {"labels": labels, "activation": _choose_activation(config, task)}


def _write_onnx(job: Job, model: Any, example: dict[str, Any]) -> None:
    """With several lengths the graph has a dynamic axis, so that one export serves them all."""
    axes = {1: LENGTH_AXIS}
    program = torch.onnx.export(
        _Graph(model, list(example), job.task).eval(),
        (tuple(example.values()),),
        input_names=list(example),
        output_names=list(TASKS[job.task].outputs),
        dynamic_shapes=((axes,) * len(example),) if len(job.lengths) > 1 else None,
        opset_version=_OPSET,
        dynamo=True,
        verbose=False,
    )
    ClearMetadataAndDocStringPass()(program.model)  # they hold stack traces, with this host's paths
    for node in program.model.graph:
        for value in node.outputs:
            value.metadata_props.clear()
    program.save(Path(job.output, MODEL), external_data=False)


def export_checkpoint(job: Job) -> None:
    """Write the model and its tokenizer to the job's output, and all else to its scratch folder."""
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    model = load_model(job)
    if TASKS[job.task].takes_pictures:
        block, inputs = "picture", processors.describe_image_processor(job)
        example = inputs.probe
    else:
        block, inputs = "text", processors.describe_tokenizer(job, model)
        shape = 1, inputs.settings["length"]
        example = {name: torch.zeros(shape, dtype=torch.int32) for name in inputs.probe}
        example["attention_mask"][0, :2] = 1
    facts = {block: inputs.settings, **_describe_head(model.config, job.task)}
    Path(job.scratch, FACTS).write_text(json.dumps(facts), "utf-8")
    outputs = _run_model(model, inputs.probe, job.task)
    tensors = (*inputs.probe.values(), *outputs)
    np.savez(Path(job.scratch, PROBE), *(tensor[0].numpy() for tensor in tensors))
    _write_onnx(job, model, example)
