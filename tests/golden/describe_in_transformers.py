"""Have `transformers` answer a question about each picture, as one tile. This needs PyTorch.

The arguments are a checkpoint, the question, a folder and the pictures. Each picture's prompt,
greedy reply and logits go into that folder.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

if __name__ == "__main__":
    checkpoint, question, folder, *pictures = sys.argv[1:]
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        checkpoint, dtype=torch.float32
    )
    processor = transformers.AutoProcessor.from_pretrained(checkpoint, backend="pil")
    processor.image_processor.do_image_splitting = False
    for picture in pictures:
        parts = [{"type": "image", "path": picture}, {"type": "text", "text": question}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": parts}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        found = model.generate(
            **inputs, max_new_tokens=32, return_dict_in_generate=True, output_logits=True
        )
        prompt = inputs["input_ids"][0].numpy()
        np.savez(
            Path(folder, f"{Path(picture).stem}.npz"),
            prompt=prompt,
            reply=found.sequences[0, len(prompt) :].numpy(),
            logits=torch.cat(found.logits).numpy(),
        )
