"""A checkpoint is loaded in float32, with its adapter merged in. No code of its own is run."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from npu_assets.base.errors import BuildError
from npu_assets.encoders.pytorch import timm_resnets
from npu_assets.encoders.pytorch.job import Job
from npu_assets.encoders.tasks import TASKS

Tensors = dict[str, Any]

_HEAD_BIASES = ("classifier.bias", "classifier.out_proj.bias", "classifier.1.bias")
_HEAD_MATRICES = ("score.weight",)


def read_config_file(folder: Path) -> dict[str, Any]:
    """Return the content of a folder's config.json, which is empty if there is none."""
    path = folder / "config.json"
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _load_config(checkpoint: Path) -> tuple[Any, Callable[[str], str] | None]:
    """Return the config, and what renames the tensors if they are timm's."""
    stored = read_config_file(checkpoint)
    if "pretrained_cfg" in stored:
        names = stored.get("label_names") or [f"LABEL_{n}" for n in range(stored["num_classes"])]
        config = timm_resnets.make_config(stored["architecture"], id2label=dict(enumerate(names)))
        return config, timm_resnets.rename_in_classifier
    if stored.get("model_type") not in transformers.CONFIG_MAPPING:
        raise BuildError(
            f"transformers {transformers.__version__} does not know the model_type"
            f" '{stored.get('model_type')}'. Name an environment with a newer one as torch_python."
        )
    config = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    backbone = getattr(config, "backbone_config", None)
    if backbone is None or backbone.model_type != "timm_backbone":
        return config, None
    stages = list(backbone.out_indices)
    config.backbone_config = timm_resnets.make_config(backbone.backbone, out_indices=stages)
    return config, timm_resnets.rename_in_detector


def _take_labels_of_adapter(config: Any, adapter: Path, tensors: Tensors) -> None:
    """An adapter's head has its own classes. PEFT saves no names for them, but a user may."""
    own_config = read_config_file(adapter)
    config.problem_type = own_config.get("problem_type", config.problem_type)
    named = own_config.get("id2label") or config.id2label
    heads = (own for name, own in tensors.items() if name.endswith(_HEAD_BIASES + _HEAD_MATRICES))
    count = len(next(heads, named))
    if len(named) != count:
        named = {index: f"LABEL_{index}" for index in range(count)}
    config.id2label = {int(index): label for index, label in named.items()}


def _link_without_adapter(checkpoint: Path, folder: Path) -> Path:
    """`from_pretrained` would apply an adapter that lies beside the weights, unmerged."""
    folder.mkdir()
    for path in checkpoint.iterdir():
        if not path.name.startswith("adapter_"):
            (folder / path.name).symlink_to(path)
    return folder


def _load_weights(job: Job, config: Any, rename: Callable[[str], str] | None) -> tuple[Any, Any]:
    task, checkpoint = TASKS[job.task], Path(job.checkpoint)
    auto_class = getattr(transformers, task.auto_class)
    if type(config) not in auto_class._model_mapping:
        raise BuildError(f"A '{config.model_type}' cannot be {task.title}. Correct `task`.")
    options = {
        "config": config,
        "dtype": torch.float32,
        "attn_implementation": "eager",  # sdpa adds IsNaN and Where to every layer
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,
    }
    if rename:
        stored = load_file(checkpoint / "model.safetensors")
        tensors = {rename(name): tensor for name, tensor in stored.items()}
        model_class = type(auto_class.from_config(config))
        model, report = model_class.from_pretrained(None, state_dict=tensors, **options)
    else:
        folder = _link_without_adapter(checkpoint, Path(job.scratch, "checkpoint"))
        model, report = auto_class.from_pretrained(
            folder, trust_remote_code=False, use_safetensors=True, **options
        )
    return model, {*report["missing_keys"], *(key[0] for key in report["mismatched_keys"])}


def _merge_adapter(model: Any, adapter: Path, tensors: Tensors) -> Any:
    import peft  # only an adapter needs it

    settings = peft.PeftConfig.from_pretrained(str(adapter))
    if settings.is_prompt_learning:
        raise BuildError(f"An adapter of type {settings.peft_type.value} cannot be merged.")
    tuned = peft.PeftModel.from_pretrained(model, str(adapter))
    taken = peft.get_peft_model_state_dict(tuned, save_embedding_layers=False)
    if unused := sorted(name for name in tensors.keys() - taken.keys() if ".lora_" in name):
        raise BuildError(
            f"The adapter's {unused[0]} adapts nothing here. Set `checkpoint` to the model that it"
            " was trained on, and `task` to what it was trained for."
        )
    return tuned.merge_and_unload()


def load_model(job: Job) -> Any:
    """Load the model for the job's task, and refuse one with any weights that nobody trained."""
    config, rename = _load_config(Path(job.checkpoint))
    tuned: Tensors = {}
    if job.adapter:
        tuned = load_file(Path(job.adapter, "adapter_model.safetensors"))
        _take_labels_of_adapter(config, Path(job.adapter), tuned)
    model, missing = _load_weights(job, config, rename)
    missing -= {name.removeprefix("base_model.model.") for name in tuned}
    poolers = {name for name in missing if name.startswith("pooler.")}  # only of a bare model
    if untrained := sorted(missing - poolers):
        raise BuildError(
            f"The checkpoint has no weights that fit {untrained[0]}, so it is not"
            f" {TASKS[job.task].title}. Name the fine-tuned model, or correct `task`."
        )
    if poolers:
        model.pooler = None
    if job.adapter:
        model = _merge_adapter(model, Path(job.adapter), tuned)
    return model.eval()
