"""llama.cpp's own programs quantise a SmolLM2 checkpoint, and its weights are read back."""

import json
import os
import shutil
import sys
from functools import cached_property
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

from measure import REPOSITORY, measure
from npu_assets.base import files
from npu_assets.models.tensors import Floats
from npu_assets.models.weights import Weights, tensor_shapes
from npu_assets.text.tokenizer import Tokenizer

_OUR_TEXTS = REPOSITORY / "workflow/npu_assets/quantize/texts"
_CHUNK_TOKENS, _CHUNKS = 256, 27
_WIKITEXT_CHARACTERS = 17_000  # about 16 chunks. Our own chats, prose and code fill the others


def _run_program(name: str, *arguments: object) -> None:
    program = shutil.which(name) or sys.exit(f"{name} is not on PATH. Install llama.cpp.")
    measure([program, *map(str, arguments)], Path.cwd())


class LlamaCpp:
    """This keeps a checkpoint's GGUF file and importance matrix in `folder`."""

    def __init__(self, checkpoint: Path, wikitext: Path, folder: Path) -> None:
        self._checkpoint, self._wikitext, self._folder = checkpoint, wikitext, folder
        self._weights = Weights(checkpoint)
        decoder = self._weights.decoder
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, decoder.layers)
        self._names = {
            name: str(names.get_name(name, try_suffixes=(".weight",)))
            for name, _ in tensor_shapes(decoder)
        }
        folder.mkdir(exist_ok=True)

    def _reorder_for_rope(self, name: str, matrix: Floats, *, back: bool = False) -> Floats:
        """llama.cpp pairs a head's neighbouring rows, and a checkpoint pairs its two halves."""
        if not name.endswith(("q_proj.weight", "k_proj.weight")):
            return matrix
        half = self._weights.decoder.head_size // 2
        pairs = matrix.reshape(-1, *((half, 2) if back else (2, half)), matrix.shape[1])
        return pairs.swapaxes(1, 2).reshape(matrix.shape)

    def _write_gguf(self, path: Path) -> None:
        decoder = self._weights.decoder
        config = decoder.config
        tokenizer = files.read_json(self._checkpoint / "tokenizer.json")
        bpe, special = tokenizer["model"], {token["id"] for token in tokenizer["added_tokens"]}
        writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_rope_freq_base(config["rope_theta"])
        writer.add_block_count(decoder.layers)
        writer.add_embedding_length(decoder.hidden_size)
        writer.add_head_count(decoder.heads)
        writer.add_head_count_kv(decoder.kv_heads)
        writer.add_layer_norm_rms_eps(decoder.epsilon)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_add_bos_token(False)
        writer.add_token_list([token for token, _ in sorted(bpe["vocab"].items(), key=_by_id)])
        kinds = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.NORMAL}
        writer.add_token_types([kinds[number in special] for number in range(len(bpe["vocab"]))])
        writer.add_token_merges([_join_merge(merge) for merge in bpe["merges"]])
        for name, theirs in self._names.items():
            values = self._reorder_for_rope(name, self._weights.read(name))
            writer.add_tensor(theirs, values.astype(np.float16) if values.ndim > 1 else values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def _join_calibration_texts(self) -> str:
        """The chats come first, so that one of them opens a chunk as it does a conversation."""
        tokenizer = Tokenizer(self._checkpoint)
        chats = json.loads((_OUR_TEXTS / "calibration_chats.json").read_bytes())
        rendered = "".join(tokenizer.render(chat, ask=False) for chat in chats)
        wikitext = (self._wikitext / "valid.txt").read_text("utf-8")[:_WIKITEXT_CHARACTERS]
        return rendered + wikitext + (_OUR_TEXTS / "calibration.txt").read_text("utf-8")

    @cached_property
    def _prepared(self) -> tuple[Path, Path]:
        """The model in 16 bits, and its importance matrix."""
        model, importance = self._folder / "f16.gguf", self._folder / "imatrix.gguf"
        if not importance.exists():
            self._write_gguf(model)
            text = self._folder / "calibration.txt"
            text.write_text(self._join_calibration_texts(), "utf-8")
            draft = self._folder / "unfinished.gguf"  # the program saves as it goes
            paths = "-m", model, "-f", text, "-o", draft
            sizes = "-c", _CHUNK_TOKENS, "-b", _CHUNK_TOKENS, "--chunks", _CHUNKS
            switches = "--parse-special", "--no-ppl", "-t", _count_cores()
            _run_program("llama-imatrix", *paths, *sizes, *switches)
            draft.rename(importance)
        return model, importance

    def quantize(self, kind: str, output: Path) -> float:
        """Write a checkpoint with the weights of the type `kind`, and return its layers' bits.

        The embedding and the head get Q8_0, as ours have 8 bits.
        """
        model, importance = self._prepared
        quantized = output / "quantized.gguf"
        ends = "--token-embedding-type", "q8_0", "--output-tensor-type", "q8_0"
        job = model, quantized, kind, _count_cores()
        _run_program("llama-quantize", "--imatrix", importance, *ends, *job)
        stored = {tensor.name: tensor for tensor in gguf.GGUFReader(quantized).tensors}
        restored = {}
        for name, theirs in self._names.items():
            values = gguf.dequantize(stored[theirs].data, stored[theirs].tensor_type)
            restored[name] = self._reorder_for_rope(name, values, back=True).astype(np.float16)
        save_file(restored, output / "model.safetensors")
        files.copy(self._checkpoint / "config.json", output / "config.json")
        layers = [t for name, t in stored.items() if name.startswith("blk.") and len(t.shape) > 1]
        return 8 * sum(int(t.n_bytes) for t in layers) / sum(int(t.n_elements) for t in layers)


def _by_id(entry: tuple[str, int]) -> int:
    return entry[1]


def _join_merge(merge: str | list[str]) -> str:
    return merge if isinstance(merge, str) else " ".join(merge)


def _count_cores() -> int:
    return len(os.sched_getaffinity(0))
