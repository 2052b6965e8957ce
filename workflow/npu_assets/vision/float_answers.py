"""These steps take chats with pictures through the float model, to calibrate or to evaluate on.

Each writes `cases.json`, with the prompt's `tokens` and the `reply` of every chat, and `<n>.npz`
with its `ImageRows`.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.isolation import isolated
from npu_assets.models.image_rows import CASES, ImageRows
from npu_assets.models.reference import compute_float_logits, generate_greedily
from npu_assets.models.tensors import Floats
from npu_assets.quantize.arithmetic import pin_kernels
from npu_assets.text.constraints import ConstrainedChoice, load_vocabulary
from npu_assets.text.token_ids import read_token_ids
from npu_assets.text.tokenizer import Tokenizer
from npu_assets.vision import chats as sources
from npu_assets.vision.chats import Chat
from npu_assets.vision.prompts import (
    ContextFullError,
    PicturePrompt,
    PictureTokenizer,
    digest_tile,
    list_pictures,
    make_settings,
)
from npu_assets.vision.reference import run_float_tower
from npu_assets.vision.tensor_names import CALIBRATION_TILES
from npu_assets.vision.towers import read_tower
from npu_runner.scoring.tasks import pick_choice, read_constraint

_CALIBRATION_CHATS, _EVALUATION_CHATS, _TOWER_TILES = 12, 32, 8
_OWN_REPLY_TOKENS, _GIVEN_REPLY_TOKENS = 32, 128
_BATCH_CHATS = 8
_SHOWN_CHATS, _THUMBNAIL = 12, (320, 320)

Case = dict[str, Any]


def _spread(items: Sequence[Any], most: int) -> list[Any]:
    return [items[index] for index in sorted({len(items) * n // most for n in range(most)})]


class FloatModel:
    """This is a vision-language model in float32, with the entry's way of preparing pictures."""

    def __init__(
        self, checkpoint: Path, tokenizer: Path, context_length: int, image_tiles: int
    ) -> None:
        self._checkpoint, self._context = checkpoint, context_length
        self._tower, self._eos = read_tower(checkpoint, image_tiles), read_token_ids(tokenizer).eos
        self._text = Tokenizer(tokenizer)
        self._load_vocabulary = cache(partial(load_vocabulary, tokenizer, self._eos[0]))
        settings = make_settings(checkpoint, self._tower, self._text, context_length)
        self.tokenizer = PictureTokenizer(self._text, settings)

    def keep_fitting(self, chats: Sequence[Chat]) -> list[Chat]:
        """Leave out built-in chats that do not fit in the context, unless none does."""
        fitting = []
        for chat in chats:
            with suppress(ContextFullError):
                self.tokenizer.encode(chat.open())
                fitting.append(chat)
        return fitting or list(chats)

    def _run_tower(self, prompts: Sequence[PicturePrompt]) -> list[ImageRows]:
        tiles = {digest_tile(tile): tile for prompt in prompts for tile in prompt.tiles}
        outputs = run_float_tower(self._checkpoint, self._tower, list(tiles.values()))
        rows, shape = dict(zip(tiles, outputs, strict=True)), self._tower.shape
        none = np.empty((0, 1 + len(shape.deepstack_layers), shape.output_width), np.float32)
        return [
            ImageRows(
                prompt.places,
                np.concatenate([none, *(rows[digest_tile(tile)] for tile in prompt.tiles)]),
                prompt.rope_positions,
            )
            for prompt in prompts
        ]

    def _encode_reply(self, chat: Chat, reply: str) -> list[int]:
        """Tokenise a reply as the template writes it, which may put a space first."""
        said = chat.open()
        asked = self.tokenizer.render(said)
        answer = {"role": "assistant", "content": reply}
        whole = self.tokenizer.render(said._replace(messages=[*said.messages, answer], ask=False))
        before = whole.removeprefix(asked).partition(reply.strip())[0]
        return self._text.encode((before if before.isspace() else "") + reply.strip())

    def score(self, prompt: Sequence[int], reply: Sequence[int], images: ImageRows) -> Floats:
        """Return the logits after a prompt, and after each token of a reply."""
        rows = range(len(prompt) - 1, len(prompt) + len(reply))
        sequence = [*prompt, *reply]
        return compute_float_logits(
            self._checkpoint, [sequence], [rows], self._context, images=[images]
        )[0]

    def _answer_task(self, chat: Chat, task: Case, case: Case, images: ImageRows) -> Case:
        task = task | {"digest": files.digest([case["tiles"], case["tokens"], task | {"line": 0}])}
        if "choices" not in task:
            return task | {"float": case["text"]}
        task["choice_tokens"] = [self._encode_reply(chat, choice) for choice in task["choices"]]
        if len(case["tokens"]) + max(map(len, task["choice_tokens"])) >= self._context:
            raise BuildError(f"{chat.title}: a choice does not fit in the context. Shorten it.")
        score = partial(self.score, images=images)
        return task | {"float": pick_choice(task | {"tokens": case["tokens"]}, score)}

    def answer(self, chats: Sequence[Chat]) -> list[tuple[Case, PicturePrompt, ImageRows]]:
        """Have the model reply to each chat. `reply` is the chat's own if it has one."""
        prompts = [self.tokenizer.encode(chat.open()) for chat in chats]
        images, tokens = self._run_tower(prompts), [prompt.tokens for prompt in prompts]
        lengths = [(chat.task or {}).get("max_tokens", _OWN_REPLY_TOKENS) for chat in chats]
        choosers = {
            place: ConstrainedChoice(self._load_vocabulary(), constraint)
            for place, chat in enumerate(chats)
            if (constraint := read_constraint(chat.task or {}))
        }
        replies = generate_greedily(
            self._checkpoint, tokens, max(lengths), self._eos, self._context, choosers, images
        )
        results = []
        for chat, prompt, rows, own, most in zip(
            chats, prompts, images, replies, lengths, strict=True
        ):
            room = self._context - len(prompt.tokens) - 1
            own = own[: min(most, room)]
            reply = (
                self._encode_reply(chat, chat.reply)[:_GIVEN_REPLY_TOKENS] if chat.reply else own
            )
            case = {
                "name": f"{chat.title}: {chat.question}",
                "tiles": list(map(digest_tile, prompt.tiles)),
                "tokens": prompt.tokens,
                "reply": reply[:room],
                "own_reply": own,
                "max_tokens": min(most, room),
                "text": self._text.own.decode(own).strip(),
            }
            case["task"] = chat.task and self._answer_task(chat, chat.task, case, rows)
            results.append((case, prompt, rows))
        return results


def list_calibration_chats(
    model: FloatModel, source: Path | None, photographs: Path | None
) -> list[Chat]:
    """Return a few of the user's chats, or else the built-in ones."""
    if source:
        chats = sources.read_chats(source)
        return _spread([chat for chat in chats if list_pictures(chat.messages)], _CALIBRATION_CHATS)
    assert photographs
    return model.keep_fitting(
        sources.list_built_in_chats(photographs, sources.CALIBRATION_PHOTOGRAPHS)
    )


def list_evaluation_chats(
    model: FloatModel, data: Path | None, tasks: Path | None, photographs: Path | None
) -> list[Chat]:
    """Return some of the user's chats, or else the built-in ones; and then every task."""
    if data:
        chats = _spread(sources.read_chats(data), _EVALUATION_CHATS)
    else:
        assert photographs
        chats = model.keep_fitting(
            sources.list_built_in_chats(photographs, sources.EVALUATION_PHOTOGRAPHS)
        )
    return [*chats, *(sources.read_picture_tasks(tasks) if tasks else ())]


def _write_calibration(
    settings: tuple[Path, Path, int, int],
    source: Path | None,
    photographs: Path | None,
    folder: Path,
) -> None:
    model = FloatModel(*settings)
    answered = model.answer(list_calibration_chats(model, source, photographs))
    tiles = {digest_tile(tile): tile for _, prompt, _ in answered for tile in prompt.tiles}
    chosen: dict[str, Any] = dict(_spread(list(tiles.items()), _TOWER_TILES))
    np.savez(folder / CALIBRATION_TILES, **chosen)
    for number, (_, _, images) in enumerate(answered):
        images.save(folder / f"{number}.npz")
    files.write_json(folder / CASES, {"cases": [case for case, _, _ in answered]})


def write_calibration(
    *,
    checkpoint: Path,
    tokenizer: Path,
    source: Path | None,
    photographs: Path | None,
    context_length: int,
    image_tiles: int,
    output: Path,
) -> None:
    """Write the chats that the decoder is calibrated on, and the tiles for the tower."""
    output.mkdir()
    settings = checkpoint, tokenizer, context_length, image_tiles
    job = partial(_write_calibration, settings, source, photographs, output)
    isolated(job, "Answering the calibration chats", env=pin_kernels())


def _save_thumbnails(chat: Chat, number: int, folder: Path) -> list[str]:
    names = []
    for index, picture in enumerate(list_pictures(chat.open().messages)):
        picture.thumbnail(_THUMBNAIL)
        names.append(f"{number}_{index}.jpg")
        picture.save(folder / names[-1])
    return names


def write_evaluation(
    *,
    checkpoint: Path,
    tokenizer: Path,
    data: Path | None,
    tasks: Path | None,
    photographs: Path | None,
    context_length: int,
    image_tiles: int,
    threads: int = 1,
    output: Path,
) -> None:
    """Write the float model's answers, with its logits as `<n>.npy` for chats that are no task.

    `<n>_tiles.npz` has a chat's tiles, and the first chats have thumbnails for the report.
    """
    output.mkdir()
    model = FloatModel(checkpoint, tokenizer, context_length, image_tiles)
    chats, cases = list_evaluation_chats(model, data, tasks, photographs), list[Case]()
    for start in range(0, len(chats), _BATCH_CHATS):
        with threadpool_limits(threads):
            answered = model.answer(chats[start : start + _BATCH_CHATS])
        for number, (case, prompt, images) in enumerate(answered, start):
            images.save(output / f"{number}.npz")
            np.savez(output / f"{number}_tiles.npz", *prompt.tiles)
            if not case["task"]:
                np.save(
                    output / f"{number}.npy", model.score(case["tokens"], case["reply"], images)
                )
            is_shown = number < _SHOWN_CHATS
            cases.append(
                case
                | {"media": _save_thumbnails(chats[number], number, output) if is_shown else []}
            )
    files.write_json(output / CASES, {"cases": cases})
