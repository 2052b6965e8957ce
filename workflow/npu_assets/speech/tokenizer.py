"""Whisper's tokenizer only turns ids into text, but GenAI needs all of it."""

import json
from pathlib import Path

import tokenizers

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.text.vocabulary import load_tokenizer
from npu_runner.transcription import Prompting

_SLOW_FILES = ("vocab.json", "merges.txt", "added_tokens.json")


def _build_from_vocabulary(checkpoint: Path) -> tokenizers.Tokenizer:
    """Before `transformers` 5, `WhisperProcessor` saved these files and no tokenizer.json."""
    vocabulary, merges, added = (checkpoint / name for name in _SLOW_FILES)
    try:
        model = tokenizers.models.BPE.from_file(str(vocabulary), str(merges))
    except Exception as error:  # the library raises nothing narrower
        raise BuildError(
            f"{vocabulary} or {merges} is damaged ({error}). Get whole copies."
        ) from error
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    ids = files.read_json(added)
    tokenizer.add_special_tokens(sorted(ids, key=ids.__getitem__))
    return tokenizer


def read_tokenizer(checkpoint: Path, prompting: Prompting) -> tokenizers.Tokenizer:
    """Read the checkpoint's tokenizer, and refuse one that lacks the model's own tokens."""
    if (checkpoint / "tokenizer.json").is_file():
        tokenizer = load_tokenizer(checkpoint)
    elif all((checkpoint / name).is_file() for name in _SLOW_FILES):
        tokenizer = _build_from_vocabulary(checkpoint)
    else:
        raise BuildError(
            "The checkpoint has no tokenizer.json. Add it: `WhisperProcessor.save_pretrained`"
            " writes it, and the base model's will do."
        )
    if tokenizer.id_to_token(prompting.start) != "<|startoftranscript|>":
        raise BuildError(
            f"The tokenizer's token {prompting.start} is not <|startoftranscript|>, so it belongs"
            " to another model. Use the tokenizer files that were saved with the weights."
        )
    return tokenizer


def write_tokenizer(checkpoint: Path, prompting: Prompting, folder: Path) -> None:
    """Write the two files from which GenAI and the library `tokenizers` read the tokenizer."""
    tokenizer = read_tokenizer(checkpoint, prompting)
    content = json.loads(tokenizer.to_str()) | {"post_processor": None}
    content["model"]["merges"] = list(map(" ".join, content["model"]["merges"]))
    (folder / "tokenizer.json").write_text(json.dumps(content, ensure_ascii=False), "utf-8")
    end = tokenizer.id_to_token(prompting.eos)
    settings = {
        "tokenizer_class": "WhisperTokenizer",
        **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), end),
        "add_bos_token": False,
        "clean_up_tokenization_spaces": False,
    }
    files.write_json(folder / "tokenizer_config.json", settings)
