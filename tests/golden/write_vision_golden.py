"""Write vision.npz: the tokens and logits that `transformers` gives for a chat with two pictures.

Name the Python of an environment that has torch, Pillow and transformers 5.27.1:

    PYTHONPATH=tests scripts/run python tests/golden/write_vision_golden.py OTHER/bin/python
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

GOLDEN = Path(__file__).with_name("vision.npz")
# Case -> family and image_tiles.
CASES = {
    "idefics3-whole": ("idefics3", 1),
    "idefics3-split": ("idefics3", 4),
    "qwen2_5_vl": ("qwen2_5_vl", 1),
    "qwen3_vl": ("qwen3_vl", 1),
}
PICTURES, ROWS = ((1, 150, 70), (2, 9, 21)), 4


def make_messages(first, second):
    turns = [
        ("user", [{"type": "image", "image": first}, {"type": "text", "text": "What is it?"}]),
        ("assistant", [{"type": "text", "text": "A field."}]),
        ("user", [{"type": "text", "text": "And "}, {"type": "image", "image": second}]),
    ]
    return [{"role": role, "content": content} for role, content in turns]


def _prepare_for_qwen(images, tokenizer, text, pictures):
    """Qwen's own processor cannot be made without torchvision, which it wants for videos."""
    inputs, pad = dict(images(pictures, return_tensors="pt")), "<|image_pad|>"
    first, *rest = text.split(pad)
    counts = (int(grid.prod()) // 4 for grid in inputs["image_grid_thw"])
    text = first + "".join(pad * n + piece for n, piece in zip(counts, rest, strict=True))
    inputs |= tokenizer(text, return_tensors="pt")
    is_image = inputs["input_ids"] == tokenizer.convert_tokens_to_ids(pad)
    return inputs | {"mm_token_type_ids": is_image.int()}


def run_transformers(root):
    import torch
    import transformers as hf
    from PIL import Image

    pictures, results = [Image.open(root / f"{seed}.png") for seed, *_ in PICTURES], {}
    for case, (family, tiles) in CASES.items():
        folder = root / family
        model = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        tokenizer = hf.AutoTokenizer.from_pretrained(folder)
        template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
        text = tokenizer.apply_chat_template(
            make_messages(*pictures),
            chat_template=template,
            tokenize=False,
            add_generation_prompt=True,
        )
        if family == "idefics3":
            images = hf.Idefics3ImageProcessorPil.from_pretrained(
                folder, do_image_splitting=tiles > 1
            )
            processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=4)
            inputs = processor(text=text, images=pictures, return_tensors="pt")
        else:
            images = hf.Qwen2VLImageProcessorPil.from_pretrained(folder)
            inputs = _prepare_for_qwen(images, tokenizer, text, pictures)
        found = model.generate(
            **inputs, max_new_tokens=ROWS, return_dict_in_generate=True, output_logits=True
        )
        results[f"{case}-tokens"] = found.sequences[0].numpy()
        results[f"{case}-logits"] = torch.cat(found.logits).numpy()
    np.savez_compressed(GOLDEN, **results)


if __name__ == "__main__":
    if sys.argv[1] == "--toys":
        run_transformers(Path(sys.argv[2]))
    else:
        from support.vision import CONFIGS, draw_picture, write_vision_toy

        with tempfile.TemporaryDirectory() as scratch:
            for picture in PICTURES:
                draw_picture(*picture).save(Path(scratch, f"{picture[0]}.png"))
            for name in CONFIGS:
                write_vision_toy(Path(scratch, name), name)
            subprocess.run([sys.argv[1], __file__, "--toys", scratch], check=True)
