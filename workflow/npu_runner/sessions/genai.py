"""This driver runs a twin or a bundle in ONNX Runtime GenAI, a step at a time."""

import gc
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime_genai as og
import onnxruntime_qnn
from numpy.typing import NDArray

from npu_runner.constraint import Constraint
from npu_runner.normalization import normalize
from npu_runner.sessions.genai_config import IMAGE_ROWS, ROPE_POSITIONS, Pipeline
from npu_runner.sessions.interface import Logits, Session
from npu_runner.sessions.qnn import NPU_ONLY_OPTIONS, PROVIDER
from npu_runner.sessions.text_stream import TextStream, read_special_tokens, select_call_markers

# The outputs of a pipeline's stages from which the logits of a whole window are read.
_STORED_LOGITS, _LOGITS_ENCODING = "logits", "logits_encoding"
_DEQUANTIZED_LOGITS, _LAST_ROW = "logits_dequantized", "last_row"

Search = Mapping[str, float]
"""These are GenAI's search options, which override those of a folder's config."""
GREEDY: Search = {"do_sample": False, "repetition_penalty": 1.0}


class Images(NamedTuple):
    """A tower's `rows` take the place of the tokens at `places`."""

    places: NDArray[np.intp]
    rows: NDArray[np.uint16]
    rope_positions: NDArray[np.int32]
    """Only a decoder with M-RoPE reads these."""


@cache
def register_provider() -> None:
    """Make the QNN provider known to GenAI. A bundle needs it, and a twin does not."""
    og.register_execution_provider_library(PROVIDER, onnxruntime_qnn.get_library_path())


class Model:
    """A model is a twin or a bundle that is loaded in GenAI.

    With `emulated`, the folder's options that need a real NPU are overridden. `threads` overrides
    the number that its graphs use on the CPU, which changes no result.
    """

    def __init__(
        self, folder: Path, pipeline: Pipeline, *, emulated: bool = False, threads: int = 0
    ) -> None:
        self.folder, self.pipeline = folder, pipeline
        self._emulated, self._threads = emulated, threads
        self.window, self.capacity, self.eos = pipeline.window, pipeline.capacity, pipeline.eos
        self.has_one_turn = pipeline.uses_shared_memory and not emulated
        """Whether GenAI refuses a second prompt in a conversation."""
        self._model: og.Model | None = self._load()
        self._is_used = False

    def _load(self) -> og.Model:
        config = og.Config(str(self.folder))
        if self._threads:
            options = {"session_options": {"intra_op_num_threads": self._threads}}
            config.overlay(json.dumps({"model": {"decoder": options}}))
        if self._emulated:
            for name in NPU_ONLY_OPTIONS:
                config.set_provider_option("QNN", name, "0")
            config.clear_decoder_provider_options_hardware_device_type("QNN")
            config.clear_decoder_provider_options_hardware_device_id("QNN")
            config.clear_decoder_provider_options_hardware_vendor_id("QNN")
        return og.Model(config)

    def start(self, *, greedy: bool = True) -> "GenaiSession":
        """Start a conversation. Unless it is `greedy`, it samples as the folder's config says."""
        return GenaiSession(self, GREEDY if greedy else {})

    def create_generator(self, search: Search, constraint: Constraint | None) -> og.Generator:
        """Return GenAI's own object for a new conversation, which a session drives."""
        if self.pipeline.releases_stages and self._is_used:
            self.close()  # a new generator crashes on a released stage
            self._model = self._load()
        self._is_used = True
        params = og.GeneratorParams(self._model)
        if search:
            params.set_search_options(**search)
        if constraint:
            params.set_guidance(*constraint)
        return og.Generator(self._model, params)

    def close(self) -> None:
        """Free the model. Once its sessions are closed too, its stages write their profiles."""
        self._model = None
        gc.collect()


class GenaiSession(Session[Sequence[int], int]):
    """This session takes and yields token ids, and can show the logits at every position."""

    def __init__(self, model: Model, search: Search) -> None:
        self.model, self.search = model, search
        self._generator: og.Generator = None
        self.reset()

    def reset(self, constraint: Constraint | None = None) -> None:
        """Start a new conversation. A `constraint` holds for its first reply, and its only one."""
        self.close()  # so that two KV caches are never held at once
        self._generator = self.model.create_generator(self.search, constraint)
        self._is_spent = bool(constraint)
        """A generator that has a constraint, or that failed on a prompt, takes no further turn."""
        self.tokens: list[int] = []
        """The tokens that the model was given or has chosen, except for any EOS that it chose."""
        self._is_behind = False
        """GenAI runs a chosen token only when it needs the logits, and an append skips that."""
        self._image_inputs: dict[str, NDArray[Any]] = {}
        """GenAI takes each only once, and goes on reading the array that it was given."""

    def close(self) -> None:
        """Free the conversation's KV cache."""
        self._generator = None

    @property
    def is_full(self) -> bool:
        """Whether the context has no room for another token."""
        return len(self.tokens) >= self.model.capacity

    def prepare_for(
        self,
        tokens: Sequence[int],
        constraint: Constraint | None = None,
        images: Images | None = None,
    ) -> Sequence[int]:
        """Return the end of a whole conversation that is still to be appended, and set its images.

        That is all of it, after a reset, unless it only adds to what the KV cache holds.
        """
        known = len(self.tokens)
        has_grown = known < len(tokens) and list(tokens[:known]) == self.tokens
        is_spent = self._is_spent or (known and self.model.has_one_turn)
        if constraint or is_spent or not has_grown or self._has_other_images(images):
            self.reset(constraint)
        if images:
            self.set_images(images)
        return tokens[len(self.tokens) :]

    def _make_image_inputs(self, images: Images) -> dict[str, NDArray[Any]]:
        rows = np.zeros((self.model.capacity, images.rows.shape[1]), np.uint16)
        rows[images.places] = images.rows
        if self.model.pipeline.has_mrope:
            return {IMAGE_ROWS: rows, ROPE_POSITIONS: images.rope_positions.copy()}
        return {IMAGE_ROWS: rows}

    def _has_other_images(self, images: Images | None) -> bool:
        """All pictures of one size have the same tokens, so those cannot tell them apart."""
        known, held = len(self.tokens), self._image_inputs
        if not (known or held):
            return False
        wanted = self._make_image_inputs(images) if images else {}
        if wanted.keys() != held.keys():
            return True
        return not all(np.array_equal(wanted[name][:known], held[name][:known]) for name in held)

    def set_images(self, images: Images) -> None:
        """Put a tower's rows in the place of some tokens. The first call precedes any append."""
        for name, values in self._make_image_inputs(images).items():
            if name in self._image_inputs:
                self._image_inputs[name][:] = values
            else:
                self._image_inputs[name] = values
                self._generator.set_model_input(name, values)

    def append(self, tokens: Sequence[int], /) -> None:
        """Feed `tokens` through the prompt graphs."""
        if self._is_behind:
            self.logits()
        try:
            self._generator.append_tokens(np.array(tokens, np.int32))
        except RuntimeError:
            self._is_spent = True
            raise
        self.tokens += tokens

    def logits(self) -> Logits:
        """Return the logits of the next token."""
        self._is_behind = False
        return np.array(self._generator.get_logits(), np.float32).reshape(-1)

    def score(self, tokens: Sequence[int]) -> Logits:
        """Append `tokens`, and return the logits that follow each of them."""
        rows = []
        for start in range(0, len(tokens), self.model.window):
            window = tokens[start : start + self.model.window]
            self.append(window)
            rows.append(self._read_last_rows(len(window)))
        return np.concatenate(rows)

    def _read_last_rows(self, count: int) -> Logits:
        read = self._generator.get_output
        if count == 1 or self.model.pipeline.pads_windows:
            return np.array(read(_DEQUANTIZED_LOGITS)[0, :count])
        end = read(_LAST_ROW)[0] + 1
        scale, zero_point = read(_LOGITS_ENCODING)
        stored = read(_STORED_LOGITS)[0, end - count : end]
        return np.asarray((stored - zero_point) * scale, np.float32)

    def _choose(self) -> int | None:
        self._generator.generate_next_token()
        token = int(self._generator.get_next_tokens()[0])
        if token in self.model.eos:  # an EOS never enters the cache
            self._is_behind = False
            return None
        self._is_behind = True
        self.tokens.append(token)
        return token

    def generate(self, max_tokens: int) -> Iterator[int]:
        """Yield tokens up to an EOS, `max_tokens` or the end of the context."""
        for _ in range(min(max_tokens, self.model.capacity - len(self.tokens))):
            if (token := self._choose()) is None:
                return
            yield token

    def force(self, token: int) -> None:
        """Have the model choose `token`, which then goes through the token graphs."""
        certain = np.zeros((1, 1, self.model.pipeline.vocab_size), np.float32)
        certain[..., token] = 1e6
        self._generator.set_logits(certain)
        self._choose()

    def force_reply(self, tokens: Sequence[int]) -> Logits:
        """Force each of `tokens`. Return the logits before the first of them, and after each."""
        rows = [self.logits()]
        for token in tokens:
            self.force(token)
            rows.append(self.logits())
        return np.stack(rows)


class StockTokenizer:
    """This is GenAI's own tokenizer, used as the program in a bundle's README uses it."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer = og.Tokenizer(str(folder))
        self._settings = json.loads((folder / "tokenizer_config.json").read_bytes())
        self._call_markers = select_call_markers(read_special_tokens(folder))

    def encode_question(self, prompt: str) -> list[int]:
        """Tokenise a prompt, as a user's message if there is a chat template."""
        if template := self._settings.get("chat_template"):
            messages = json.dumps([{"role": "user", "content": prompt}], ensure_ascii=False)
            prompt = self._tokenizer.apply_chat_template(
                messages, template_str=template, add_generation_prompt=True
            )
        prompt = normalize(prompt, self._settings.get("unicode_normalization"))
        return [int(token) for token in self._tokenizer.encode(prompt)]

    def create_stream(self) -> TextStream:
        """Return a decoder that takes one token at a time, and shows the markers of tool calls."""
        return TextStream(self._tokenizer, self._call_markers)
