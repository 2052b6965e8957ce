"""A checkpoint's task is told from its small files, before any weights are read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Task = Literal[
    "text-generation",
    "vision-language",
    "speech-recognition",
    "embedding",
    "reranking",
    "text-classification",
    "token-classification",
    "image-classification",
    "image-features",
    "object-detection",
]
MODULES = "modules.json"
"""sentence-transformers lists a model's pooling and normalisation in this file."""

_WITH_TOWER = ("idefics3", "smolvlm", "qwen2_5_vl", "qwen3_vl")
_PICTURE_KEYS = ("image_size", "patch_size", "num_channels", "pretrained_cfg")


@dataclass(frozen=True)
class Description:
    """A description holds what a checkpoint's small files say about it."""

    config: Mapping[str, Any] = field(default_factory=dict)
    """The content of config.json. It is empty if that has not been read."""
    has_modules: bool = False
    """Whether sentence-transformers saved the checkpoint."""
    adapter: Mapping[str, Any] = field(default_factory=dict)
    """The content of adapter_config.json, if there is an adapter."""

    @property
    def adapter_task(self) -> str | None:
        """PEFT's `task_type`, which it has only for models of text."""
        return self.adapter.get("task_type")

    @property
    def tuned_class(self) -> str:
        """The class that an adapter with no `task_type` was trained in."""
        mapping = self.adapter.get("auto_mapping")
        return str(mapping.get("base_model_class") or "") if isinstance(mapping, dict) else ""

    @property
    def model_type(self) -> str:
        """The name of the model's family in `transformers`."""
        return str(self.config.get("model_type") or "")

    @property
    def model_class(self) -> str:
        """The class that saved the checkpoint, such as BertForTokenClassification."""
        classes = self.config.get("architectures")
        return str(classes[0]) if isinstance(classes, list) and classes else ""

    @property
    def takes_pictures(self) -> bool:
        """Whether the model itself, and not a tower within it, takes pictures."""
        return any(key in self.config for key in _PICTURE_KEYS)

    @property
    def label_count(self) -> int:
        """The number of classes, which `transformers` takes to be 2 if the config does not say."""
        labels = self.config.get("id2label")
        return len(labels) if isinstance(labels, dict) else self.config.get("num_labels", 2)

    def has_head(self, *heads: str) -> bool:
        """Tell whether the model's class ends in one of `heads`. An adapter's head wins."""
        tuned = self.tuned_class if "For" in self.tuned_class else ""
        return (tuned or self.model_class).endswith(heads)

    @property
    def is_bare_encoder(self) -> bool:
        """Whether the checkpoint is a single encoder with no head."""
        is_composite = self.config.get("is_encoder_decoder") or "vision_config" in self.config
        is_bare = self.has_head("Model") and not self.has_head("LMHeadModel")
        return is_bare and not is_composite


def _is_reranker(model: Description) -> bool:
    return model.has_head("ForSequenceClassification") and model.label_count == 1


def _is_image_classifier(model: Description) -> bool:
    is_from_timm = "pretrained_cfg" in model.config and bool(model.config.get("num_classes"))
    heads = ("ForImageClassification", "ForImageClassificationWithTeacher")
    return is_from_timm or model.has_head(*heads)


def _is_image_encoder(model: Description) -> bool:
    return model.takes_pictures and (model.is_bare_encoder or "pretrained_cfg" in model.config)


def _is_text_encoder(model: Description) -> bool:
    return model.has_modules or (model.is_bare_encoder and "vocab_size" in model.config)


# The first row that matches gives the task.
_SIGNS: tuple[tuple[Task, Callable[[Description], bool]], ...] = (
    ("speech-recognition", lambda model: model.model_type == "whisper"),
    ("vision-language", lambda model: model.model_type in _WITH_TOWER),
    ("image-classification", _is_image_classifier),
    ("object-detection", lambda model: model.has_head("ForObjectDetection")),
    ("token-classification", lambda model: model.adapter_task == "TOKEN_CLS"),
    ("reranking", _is_reranker),
    ("text-classification", lambda model: model.adapter_task == "SEQ_CLS"),
    ("text-classification", lambda model: model.has_head("ForSequenceClassification")),
    ("token-classification", lambda model: model.has_head("ForTokenClassification")),
    ("image-features", _is_image_encoder),
    ("embedding", _is_text_encoder),
    ("embedding", lambda model: model.adapter_task == "FEATURE_EXTRACTION"),
)


def detect_task(model: Description) -> Task:
    """Return the task. A checkpoint that no row knows is taken for a language model."""
    return next((task for task, matches in _SIGNS if matches(model)), "text-generation")
