"""A toy that calls a tool when it has just been offered one, and otherwise says one sentence."""

from itertools import pairwise

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from npu_assets.base.files import read_json, write_json
from support.llm_rig import twin_of
from support.toys import write_toy

CONTEXT = 192
SENTENCE = ["The tide", " is high", " at noon."]
CALL = ["<tool_call>", '{"name": "tide",', ' "arguments": {"harbour": "Brest"}}', "</tool_call>"]
TIDE = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "The tide's height.",
        "parameters": {
            "type": "object",
            "properties": {"harbour": {"enum": ["Brest", "Cork"]}},
            "required": ["harbour"],
        },
    },
}
_VOCABULARY, _EOS, _SPEAKING, _CALLING = 680, 1, 3, 4
_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for message in messages %}<|start|>"
    "{% if message.role == 'assistant' %}<|reserved_0|>{% else %}{{ message.role }}\n{% endif %}"
    "{% for call in message.tool_calls or [] %}{{ call.function.arguments.harbour }}{% endfor %}"
    "{{ message.content }}<|eos|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>"
    "{{ '<|reserved_1|>' if tools and messages[-1].role == 'user' else '<|reserved_0|>' }}"
    "{% endif %}"
)


def _add_words(folder):
    """Make each piece an added token, in the place of one of the last, unused ones.

    A call's markers are special tokens, as LFM2's and Mistral's are.
    """
    tokenizer = read_json(folder / "tokenizer.json")
    ids = {piece: _VOCABULARY - n for n, piece in enumerate(SENTENCE + CALL, 1)}
    for piece, number in ids.items():
        del tokenizer["model"]["vocab"][f"unused{number}"]
        tokenizer["model"]["vocab"][piece] = number
        added = {"id": number, "content": piece, "special": piece in (CALL[0], CALL[-1])}
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | added)
    write_json(folder / "tokenizer.json", tokenizer)
    settings = read_json(folder / "tokenizer_config.json")
    write_json(folder / "tokenizer_config.json", settings | {"chat_template": _TEMPLATE})
    return ids


def write_scripted_toy(folder):
    write_toy(folder, vocab_size=_VOCABULARY, dtype=np.float32)
    ids, weights = _add_words(folder), load_file(folder / "model.safetensors")
    for name in weights:
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weights[name] *= 0.05
    for start, pieces in ((_SPEAKING, SENTENCE), (_CALLING, CALL)):
        script = [start, *map(ids.get, pieces), _EOS]
        weights["lm_head.weight"][script[1:-1]] = 0
        for token, following in pairwise(script):
            row = weights["model.embed_tokens.weight"][token]
            weights["lm_head.weight"][following] += 1.2 * row / np.linalg.norm(row)
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="session")
def scripted(once):
    """A folder, never to be changed, with the scripted toy/, its tokenizer/ and its twin/."""

    def make(folder):
        twin_of(write_scripted_toy(folder / "toy"), folder, context=CONTEXT)

    return once("scripted", make)
