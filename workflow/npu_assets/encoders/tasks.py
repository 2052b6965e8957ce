"""This table says how `transformers` loads each task's models, and what their graphs give."""

from typing import NamedTuple


class EncoderTask(NamedTuple):
    """A row of the table describes one task."""

    title: str
    """What messages call a model for this task."""
    auto_class: str
    outputs: tuple[str, ...]
    """The fields of the model's result that the graph keeps."""
    takes_pictures: bool = False


TASKS = {
    "embedding": EncoderTask("an embedding model", "AutoModel", ("last_hidden_state",)),
    "reranking": EncoderTask("a reranker", "AutoModelForSequenceClassification", ("logits",)),
    "text-classification": EncoderTask(
        "a text classifier", "AutoModelForSequenceClassification", ("logits",)
    ),
    "token-classification": EncoderTask(
        "a token classifier", "AutoModelForTokenClassification", ("logits",)
    ),
    "image-classification": EncoderTask(
        "an image classifier", "AutoModelForImageClassification", ("logits",), takes_pictures=True
    ),
    "image-features": EncoderTask(
        "an image encoder", "AutoModel", ("pooler_output",), takes_pictures=True
    ),
    "object-detection": EncoderTask(
        "a detector", "AutoModelForObjectDetection", ("logits", "pred_boxes"), takes_pictures=True
    ),
}
MAX_DEFAULT_LENGTH = 512  # some checkpoints take 8,192 tokens, and every text pays for them all
DETECTOR_SIZE = (480, 480)  # the least that DETR was trained on
EMULATED_SAMPLES = 2  # each takes the emulator seconds to minutes, and the CPU runs them all

TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
ENCODER_FILES = (
    *TOKENIZER_FILES,
    *PROCESSOR_FILES,
    *("merges.txt", "modules.json", "sentence_bert_config.json"),
    *("config_sentence_transformers.json", "[0-9]*_*/config.json", "*_Dense/model.safetensors"),
)
"""An encoder's checkpoint may have these files beyond a language model's."""

TIMM_RESNETS = {
    "resnet18": ("basic", (2, 2, 2, 2)),
    "resnet34": ("basic", (3, 4, 6, 3)),
    "resnet50": ("bottleneck", (3, 4, 6, 3)),
    "resnet101": ("bottleneck", (3, 4, 23, 3)),
    "resnet152": ("bottleneck", (3, 8, 36, 3)),
}
"""`transformers` has a ResNet of its own for these networks of timm, with this layer and depths."""
