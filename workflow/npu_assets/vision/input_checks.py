"""These faults of a vision-language entry show in seconds, before its weights are downloaded."""

from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.vision import chats
from npu_assets.vision.float_answers import (
    FloatModel,
    list_calibration_chats,
    list_evaluation_chats,
)
from npu_assets.vision.prompts import list_pictures


def check_chats(
    model: FloatModel, calibration: Path | None, data: Path | None, tasks: Path | None
) -> None:
    """Refuse the first of the user's chats whose pictures cannot be read, or that does not fit."""
    asked = list_calibration_chats(model, calibration, None) if calibration else []
    if data:
        evaluated = list_evaluation_chats(model, data, None, None)
        if not any(list_pictures(chat.messages) for chat in evaluated):
            raise BuildError(f"{data} holds no picture. Name text alone as validation.text.")
        asked += evaluated
    for chat in (*asked, *(chats.read_picture_tasks(tasks) if tasks else ())):
        model.tokenizer.encode(chat.open())
