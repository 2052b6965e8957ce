"""Tiny seeded vision-language checkpoints, and pictures to show them."""

import base64
import io
import json
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from support.speech import draw_tensor
from support.toys import COMMON, write_tokenizer, write_weights

TEXT_TOKENS, WIDTH, TOWER_WIDTH, TOWER_INNER = 384, 64, 32, 48
_QWEN_MARKERS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_IDEFICS_MARKERS = [
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
]
# As in SmolVLM's first template, content must be a list of parts.
_IDEFICS_TEMPLATE = (
    "<|bos|>{% for message in messages %}{{ message['role'] | capitalize }}"
    "{% if message['content'][0]['type'] == 'image' %}{{ ':' }}{% else %}{{ ': ' }}{% endif %}"
    "{% for line in message['content'] %}{% if line['type'] == 'text' %}{{ line['text'] }}"
    "{% elif line['type'] == 'image' %}{{ '<image>' }}{% endif %}{% endfor %}<|eos|>\n"
    "{% endfor %}{% if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}"
)
_QWEN_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}{% if part['type'] == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part['text'] }}{% endif %}"
    "{% endfor %}{% endif %}<|eos|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_TEXT = COMMON | {"vocab_size": TEXT_TOKENS + 8}
_SIZES = {"hidden_size": TOWER_WIDTH, "intermediate_size": TOWER_INNER, "patch_size": 4}
_QWEN_TOWER = _SIZES | {"depth": 3, "num_heads": 2, "out_hidden_size": WIDTH}
_QWEN_IDS = {
    f"{name}_token_id": TEXT_TOKENS + number
    for number, name in enumerate(("image", "vision_start", "vision_end", "video"))
}
CONFIGS = {
    "idefics3": {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "image_token_id": TEXT_TOKENS,
        "scale_factor": 2,
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _SIZES
        | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16},
    },
    # This has the flat config of the published checkpoints.
    "qwen2_5_vl": {
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        **_TEXT,
        **_QWEN_IDS,
        "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
        "vision_config": _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
    },
    "qwen3_vl": {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        **_QWEN_IDS,
        "text_config": _TEXT
        | {
            "num_hidden_layers": 3,
            "head_dim": 16,
            "rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]},
        },
        "vision_config": _QWEN_TOWER
        | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]},
    },
}
_QWEN_PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 4,
    "size": {"shortest_edge": 4 * 64, "longest_edge": 16 * 64},
}
_PROCESSORS = {
    "idefics3": {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": 32},
        "max_image_size": {"longest_edge": 16},
    },
    "qwen2_5_vl": _QWEN_PROCESSOR,
    "qwen3_vl": _QWEN_PROCESSOR | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
}
_PREFIXES = {
    "idefics3": "model.text_model.",
    "qwen2_5_vl": "model.",
    "qwen3_vl": "model.language_model.",
}
TOY_VISION = {"source": "local", "chip": "x-elite", "context_length": 192, "prompt_window": 16}


def _list_idefics_modules():
    width, inner, tower = TOWER_WIDTH, TOWER_INNER, "model.vision_model"
    modules = {
        f"{tower}.embeddings.patch_embedding": (width, 3, 4, 4),
        f"{tower}.post_layernorm": (width,),
    }
    for layer in (f"{tower}.encoder.layers.{index}" for index in range(2)):
        modules |= {f"{layer}.self_attn.{n}_proj": (width, width) for n in ("q", "k", "v", "out")}
        modules |= {f"{layer}.layer_norm{n}": (width,) for n in (1, 2)}
        modules |= {f"{layer}.mlp.fc1": (inner, width), f"{layer}.mlp.fc2": (width, inner)}
    return modules, {
        f"{tower}.embeddings.position_embedding": (16, width),
        "model.connector.modality_projection.proj": (WIDTH, 4 * width),
    }


def _list_qwen25_modules():
    width, inner = TOWER_WIDTH, TOWER_INNER
    modules = {
        "visual.merger.mlp.0": (4 * width, 4 * width),
        "visual.merger.mlp.2": (WIDTH, 4 * width),
    }
    unbiased = {"visual.patch_embed.proj": (width, 3, 2, 4, 4), "visual.merger.ln_q": (width,)}
    for layer in (f"visual.blocks.{index}" for index in range(3)):
        modules |= {f"{layer}.attn.qkv": (3 * width, width), f"{layer}.attn.proj": (width, width)}
        modules |= {f"{layer}.mlp.{name}_proj": (inner, width) for name in ("gate", "up")}
        modules[f"{layer}.mlp.down_proj"] = (width, inner)
        unbiased |= {f"{layer}.norm{n}": (width,) for n in (1, 2)}
    return modules, unbiased


def _list_qwen3_modules():
    width, inner, tower = TOWER_WIDTH, TOWER_INNER, "model.visual"
    modules = {f"{tower}.patch_embed.proj": (width, 3, 2, 4, 4)}
    for layer in (f"{tower}.blocks.{index}" for index in range(3)):
        modules |= {f"{layer}.attn.qkv": (3 * width, width), f"{layer}.attn.proj": (width, width)}
        modules |= {
            f"{layer}.mlp.linear_fc1": (inner, width),
            f"{layer}.mlp.linear_fc2": (width, inner),
        }
        modules |= {f"{layer}.norm{n}": (width,) for n in (1, 2)}
    for merger in ("merger", "deepstack_merger_list.0", "deepstack_merger_list.1"):
        modules[f"{tower}.{merger}.norm"] = (width if merger == "merger" else 4 * width,)
        modules[f"{tower}.{merger}.linear_fc1"] = (4 * width, 4 * width)
        modules[f"{tower}.{merger}.linear_fc2"] = (WIDTH, 4 * width)
    return modules, {f"{tower}.pos_embed": (25, width)}


_TOWERS = {
    "idefics3": _list_idefics_modules,
    "qwen2_5_vl": _list_qwen25_modules,
    "qwen3_vl": _list_qwen3_modules,
}


def _draw_tower(family):
    biased, unbiased = _TOWERS[family]()
    shapes = {f"{module}.weight": shape for module, shape in (biased | unbiased).items()}
    shapes |= {f"{module}.bias": shape[:1] for module, shape in biased.items()}
    # The last layers give rows a few times the size of a token's embedding, as trained towers do.
    return {
        n: draw_tensor(n, s) * np.float32(0.3 if s[0] == WIDTH else 1) for n, s in shapes.items()
    }


def write_vision_toy(folder, family):
    """Write a whole checkpoint into `folder` and return it."""
    folder, is_qwen = Path(folder), family != "idefics3"
    folder.mkdir(parents=True, exist_ok=True)
    settings = {
        "config": CONFIGS[family] | {"model_type": family, "tie_word_embeddings": False},
        "generation_config": {"bos_token_id": 0, "eos_token_id": 1},
        "preprocessor_config": _PROCESSORS[family],
        "chat_template": {"chat_template": _QWEN_TEMPLATE if is_qwen else _IDEFICS_TEMPLATE},
    }
    for name, content in settings.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    write_tokenizer(folder, TEXT_TOKENS)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(_QWEN_MARKERS if is_qwen else _IDEFICS_MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    named = json.loads((folder / "tokenizer_config.json").read_text())
    del named["added_tokens_decoder"]
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    write_weights(folder, dtype=np.float32)
    decoder = load_file(folder / "model.safetensors")
    tensors = {name.replace("model.", _PREFIXES[family]): x for name, x in decoder.items()}
    save_file(
        tensors | _draw_tower(family), folder / "model.safetensors", metadata={"format": "pt"}
    )
    return folder


def silence_partial_characters(checkpoint):
    """Keep a toy to letters and digits, since runtimes show broken UTF-8 in different ways."""
    tensors = load_file(checkpoint / "model.safetensors")
    tokenizer, head = Tokenizer.from_file(str(checkpoint / "tokenizer.json")), "lm_head.weight"
    texts = (tokenizer.decode([token]) for token in range(len(tensors[head])))
    tensors[head][[not (text.isascii() and text.isalnum()) for text in texts]] *= 0.01
    save_file(tensors, checkpoint / "model.safetensors", metadata={"format": "pt"})


def draw_picture(seed, width=60, height=40):
    """Smooth patches of colour."""
    coarse = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def encode_picture(picture, kind="png", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def make_data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def write_pictures(folder, seeds):
    """A picture for each seed, of shapes that go from tall to wide."""
    folder.mkdir()
    for number, seed in enumerate(seeds):
        draw_picture(seed, 20 + 15 * number, 70 - 10 * number).save(folder / f"{seed}.png")
    return folder
