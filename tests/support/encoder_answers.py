"""Print what transformers makes of one input, as `run --json` would. It runs beside PyTorch.

usage: encoder_answers.py CHECKPOINT TASK INPUT...
"""

import json
import sys
from unittest.mock import MagicMock

import torch
import transformers as tf
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor


def import_timm_without_torchvision():
    """PyPI's torchvision needs a PyTorch with CUDA, and timm's ResNets never call it."""
    parts = ("", ".ops", ".ops.misc", ".models", ".models.feature_extraction", ".transforms")
    names = [f"torchvision{part}" for part in (*parts, ".transforms.functional", ".datasets")]
    stand_in = MagicMock(ToTensor=object, FrozenBatchNorm2d=type("Unused", (), {}))
    sys.modules.update(dict.fromkeys(names, stand_in))
    stand_in.transforms = stand_in
    import timm

    for name in names:
        del sys.modules[name]
    from transformers.models.timm_backbone import modeling_timm_backbone as backbone

    backbone.timm, backbone.requires_backends = timm, MagicMock()


def detect(checkpoint, picture):
    """The picture keeps its own shape, as it does in the pipeline."""
    processor = AutoImageProcessor.from_pretrained(checkpoint, backend="pil")
    loader = tf.DetrForObjectDetection
    import_timm_without_torchvision()
    model = loader.from_pretrained(checkpoint)
    outputs = model(**processor(picture, return_tensors="pt"))
    [found] = processor.post_process_object_detection(outputs, 0.5, [picture.size[::-1]])
    rows = zip(*(found[key].tolist() for key in ("labels", "scores", "boxes")), strict=True)
    return [{"label": model.config.id2label[n], "score": s, "box": box} for n, s, box in rows]


def find_entities(checkpoint, text):
    rows = tf.pipeline("token-classification", checkpoint, aggregation_strategy="first")(text)
    return [{"label": r["entity_group"], "start": r["start"], "end": r["end"]} for r in rows]


def answer(checkpoint, task, *inputs):
    if task == "object-detection":
        return {"detections": detect(checkpoint, Image.open(inputs[0]).convert("RGB"))}
    if task == "token-classification":
        return {"entities": find_entities(checkpoint, *inputs)}
    is_image = task.startswith("image")
    if is_image:
        processor = AutoImageProcessor.from_pretrained(checkpoint, backend="pil")
        given = processor(Image.open(inputs[0]).convert("RGB"), return_tensors="pt")
    else:
        given = tf.AutoTokenizer.from_pretrained(checkpoint)(*inputs, return_tensors="pt")
    if task in ("embedding", "image-features"):
        states = tf.AutoModel.from_pretrained(checkpoint)(**given).last_hidden_state[0]
        vector = states[0] if is_image else torch.nn.functional.normalize(states.mean(0), dim=0)
        return {"embedding": vector.tolist()}
    loader = (
        tf.AutoModelForImageClassification if is_image else tf.AutoModelForSequenceClassification
    )
    model = loader.from_pretrained(checkpoint)
    logits = model(**given).logits[0]
    if task == "reranking":
        return {"score": float(logits)}
    score, best = logits.softmax(0).max(0)
    return {"labels": [{"label": model.config.id2label[int(best)], "score": float(score)}]}


torch.set_grad_enabled(False)
print(json.dumps(answer(*sys.argv[1:])))
