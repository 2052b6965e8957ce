"""Print what transformers makes of one input. It runs beside PyTorch.

usage: encoder_answers.py CHECKPOINT TASK INPUT...
"""

import json
import sys

import torch
import transformers as tf
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

name, task, *inputs = sys.argv[1:]
torch.set_grad_enabled(False)
if task.startswith("image"):
    processor = AutoImageProcessor.from_pretrained(name, backend="pil")
    given = processor(Image.open(inputs[0]).convert("RGB"), return_tensors="pt")
else:
    given = tf.AutoTokenizer.from_pretrained(name)(*inputs, return_tensors="pt")
if task in ("embedding", "image-features"):
    states = tf.AutoModel.from_pretrained(name)(**given).last_hidden_state[0]
    answer = (states.mean(0) if task == "embedding" else states[0]).tolist()
else:
    is_image = task == "image-classification"
    loader = (
        tf.AutoModelForImageClassification if is_image else tf.AutoModelForSequenceClassification
    )
    model = loader.from_pretrained(name)
    logits = model(**given).logits[0]
    best = model.config.id2label[int(logits.argmax())], float(logits.softmax(0).max())
    answer = float(logits) if task == "reranking" else best
print(json.dumps(answer))
