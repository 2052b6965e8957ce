"""A twin or a bundle turns sound into text here, for `run`, `serve` and the checks."""

import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.bundle.task_file import Answer, Request
from npu_assets.media.sound import SAMPLE_RATE, Samples, read_sound
from npu_assets.speech.languages import find_language_code
from npu_runner.sessions.genai import register_provider
from npu_runner.sessions.qnn import NPU_ONLY_OPTIONS
from npu_runner.sessions.whisper import Whisper
from npu_runner.transcription import Decoded, decode_recording, list_text_tokens


@dataclass(frozen=True)
class Transcript:
    """A transcript holds what was said in a recording."""

    text: str
    language: str | None
    """The language's code, such as "de". An English-only model gives none, and nor does silence."""
    seconds: float


def load_whisper(folder: Path) -> Whisper:
    """Load a twin or a bundle in GenAI. On x86, a bundle runs on the emulator."""
    is_bundle = any(folder.glob("*.bin"))
    if is_bundle:
        register_provider()
    is_emulated = is_bundle and platform.machine() == "x86_64"
    try:
        return Whisper(folder, dict.fromkeys(NPU_ONLY_OPTIONS, "0") if is_emulated else None)
    except (RuntimeError, KeyError, OSError) as error:
        raise BuildError(f"ONNX Runtime GenAI cannot load {folder}: {error}") from error


class Transcriber:
    """A transcriber keeps a twin or a bundle loaded, and takes one recording at a time."""

    def __init__(self, folder: Path) -> None:
        self._model = load_whisper(folder)

    def _find_language(self, asked: str) -> str | None:
        code, known = find_language_code(asked), self._model.prompting.languages
        if code not in (known or ["en"]):
            codes = ", ".join(sorted(known or ["en"]))
            raise BuildError(f"The model has no language '{asked}'. Name one of {codes}.")
        return code if known else None

    def decode_windows(self, samples: Samples, language: str | None) -> Iterator[Decoded]:
        """Decode sound at 16 kHz, a window at a time. By default the model finds the language."""
        code = self._find_language(language) if language else None
        return decode_recording(self._model, samples, code)

    def join_windows(self, windows: Sequence[Decoded]) -> str:
        """Return the text of a recording's decoded windows."""
        return self._model.decode(list_text_tokens(windows, self._model.prompting))

    def transcribe(self, samples: Samples, language: str | None = None) -> Transcript:
        """Transcribe sound of any length."""
        windows = list(self.decode_windows(samples, language))
        return Transcript(
            self.join_windows(windows), windows[0].language, len(samples) / SAMPLE_RATE
        )


def answer_request(folder: Path, request: Request) -> Answer:
    """Transcribe the request's recording."""
    if not request.audio or request.texts or request.image:
        raise BuildError(f"{folder} transcribes speech. Give it --audio FILE, and no other input.")
    samples = read_sound(request.audio)
    transcript = Transcriber(folder).transcribe(samples)
    return Answer({"text": transcript.text, "language": transcript.language}, transcript.text)
