"""Seeded toy encoders, and what transformers makes of some inputs. It runs beside PyTorch.

usage: write_encoders.py FOLDER
"""

import json
import string
import sys
from pathlib import Path

import numpy as np
import peft
import torch
import transformers as tf
from PIL import Image
from safetensors.torch import save_file

TEXT, OTHER = "Ann saw Oban, twice.", "A ferry stops."
LETTERS = string.ascii_lowercase + string.digits
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", ",", "."]
VOCABULARY = [*WORDS, *LETTERS, *(f"##{letter}" for letter in LETTERS)]
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 64, "initializer_range": 0.2}
FOR_TEXT = SMALL | {"vocab_size": len(VOCABULARY), "max_position_embeddings": 48}


def name_labels(*labels):
    return {"id2label": dict(enumerate(labels))}


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def save_for_text(model, folder, **settings):
    tokenizer = tf.BertTokenizer({word: n for n, word in enumerate(VOCABULARY)}, **settings)
    tokenizer("left over", truncation=True, max_length=4, padding="max_length")
    tokenizer.save_pretrained(folder)
    model.eval().save_pretrained(folder)
    return tokenizer


def write_embedder(folder):
    model = tf.BertModel(tf.BertConfig(**FOR_TEXT), add_pooling_layer=False)
    tokenizer, dense = save_for_text(model, folder), torch.nn.Linear(64, 8)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Norm"}
    modules = [{"type": f"sentence_transformers.models.{k}", "path": v} for k, v in paths.items()]
    write_json(folder / "modules.json", modules)
    modes = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    write_json(folder / "1_Pooling/config.json", modes)
    write_json(folder / "2_Dense/config.json", {"activation_function": "torch.nn.Tanh"})
    tensors = {f"linear.{name}": tensor for name, tensor in dense.state_dict().items()}
    save_file(tensors, folder / "2_Dense/model.safetensors")

    def embed(text):
        tokens = tokenizer(text, truncation=True, max_length=32, return_tensors="pt")
        states = model(**tokens).last_hidden_state[0]
        pooled = dense(torch.cat([states[0], states.mean(0)])).tanh()
        return torch.nn.functional.normalize(pooled, dim=0).tolist()

    return {text: embed(text) for text in (TEXT, "oban", TEXT * 3)}


def write_reranker(folder):
    model = tf.BertForSequenceClassification(tf.BertConfig(**FOR_TEXT, num_labels=1))
    torch.nn.init.normal_(model.classifier.bias)
    torch.nn.init.normal_(model.bert.pooler.dense.bias, std=0.2)
    tokenizer = save_for_text(model, folder)
    (folder / "model.safetensors").unlink()  # many older checkpoints have only PyTorch's own file
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return model(**tokenizer(TEXT, OTHER, return_tensors="pt")).logits.sigmoid().item()


def write_tagger(folder):
    labels = name_labels("O", "B-PER", "I-PER", "B-LOC", "I-LOC")
    config = tf.RobertaConfig(**FOR_TEXT, **labels, pad_token_id=0)
    model = tf.RobertaForTokenClassification(config)
    tokenizer = save_for_text(model, folder)
    tag = tf.pipeline("ner", model, tokenizer=tokenizer, aggregation_strategy="first")
    return [[e["entity_group"], int(e["start"]), int(e["end"])] for e in tag(TEXT)]


def write_adapter(folder):
    base = folder.with_name("base")
    tokenizer = save_for_text(tf.DistilBertForMaskedLM(tf.DistilBertConfig(**FOR_TEXT)), base)
    model = tf.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["v_lin"], init_lora_weights=False)
    tuned = peft.get_peft_model(model, lora).eval()
    tuned.save_pretrained(folder)
    ids = tokenizer(TEXT, return_tensors="pt")["input_ids"]
    return tuned(input_ids=ids).logits[0].softmax(0).tolist()


def write_pictures(folder, model, processor):
    """Each picture goes into the folder of the class that the model gives it."""
    generator = np.random.default_rng(0)
    for number in range(24):
        blocks = generator.integers(0, 256, (2, 3, 3), np.uint8)
        picture = Image.fromarray(blocks).resize((60, 45))
        logits = model(**processor(picture, return_tensors="pt")).logits
        path = folder / model.config.id2label[int(logits.argmax())] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path)
    picture.save(folder.with_name("photo.png"))
    return logits[0].softmax(0).tolist()


def write_sorter(folder):
    labels = name_labels("kite", "buoy", "gull")
    config = tf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], **labels)
    model = tf.ResNetForImageClassification(config).eval()
    processor = tf.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return write_pictures(folder.with_name("photos"), model, processor)


def write_features(folder):
    """It has neither a pooler nor a class token, and ends in a feature map."""
    sizes = {"hidden_sizes": [8], "depths": [1], "patch_sizes": [7], "strides": [4], "padding": [2]}
    model = tf.PoolFormerModel(tf.PoolFormerConfig(num_encoder_blocks=1, **sizes)).eval()
    processor = tf.ViTImageProcessorPil(size={"height": 32, "width": 32})
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    pixels = processor(Image.open(folder.with_name("photo.png")), return_tensors="pt")
    return model(**pixels).last_hidden_state[0].mean((1, 2)).tolist()


def write_detector(folder):
    shape = {"image_size": [32, 48], "patch_size": 16, "num_detection_tokens": 6}
    config = tf.YolosConfig(**SMALL, **shape, **name_labels("kite", "buoy"))
    model = tf.YolosForObjectDetection(config).eval()
    torch.nn.init.normal_(model.vit.embeddings.detection_tokens, std=5)
    model.class_labels_classifier.layers[-1].bias[2] = -3
    processor = tf.YolosImageProcessorPil(size={"height": 32, "width": 48})
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    picture = Image.open(folder.with_name("photo.png"))
    outputs = model(processor(picture, return_tensors="pt")["pixel_values"])
    [found] = processor.post_process_object_detection(outputs, 0.5, [picture.size[::-1]])
    return {key: values.tolist() for key, values in found.items()}


if __name__ == "__main__":
    root, expected = Path(sys.argv[1]).resolve(), {}
    torch.set_grad_enabled(False)
    for name in ("embedder", "reranker", "tagger", "adapter", "sorter", "features", "detector"):
        torch.manual_seed(0)
        expected[name] = globals()[f"write_{name}"](root / name)
    write_json(root / "expected.json", expected)
