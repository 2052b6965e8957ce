"""/v1/audio/transcriptions turns an uploaded sound file into text."""

import io
from typing import Any

from starlette.responses import PlainTextResponse

from npu_assets.media.sound import SAMPLE_RATE, decode_sound
from npu_assets.serve.reply import Work
from npu_assets.serve.requests import TranscriptionRequest
from npu_assets.speech.transcriber import Transcriber


def transcribe(transcriber: Transcriber, request: TranscriptionRequest) -> Work:
    """Transcribe the request's file. A hang-up is noticed after each window of 30 seconds."""
    samples, windows = decode_sound(io.BytesIO(request.file), "The file"), []
    for window in transcriber.decode_windows(samples, request.language):
        windows.append(window)
        yield None
    answer: dict[str, Any] = {"text": transcriber.join_windows(windows)}
    if request.response_format == "verbose_json":
        answer |= {"language": windows[0].language or "en", "duration": len(samples) / SAMPLE_RATE}
    yield PlainTextResponse(f"{answer['text']}\n") if request.response_format == "text" else answer
