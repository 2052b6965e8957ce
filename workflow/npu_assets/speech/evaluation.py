"""The float_speech step transcribes the evaluation recordings with the float model.

Its folder holds `cases.json`. For the first few cases it also has the logits of their first window,
as `<n>.npy`, and that window as `<n>.mp3`, for the report to play.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.progress import track
from npu_assets.media.sound import Samples, encode_mp3, read_sound
from npu_assets.speech.recordings import MOST_RECORDINGS, Recording, list_recordings
from npu_assets.speech.reference import FloatWhisper
from npu_assets.speech.tokenizer import read_tokenizer
from npu_assets.text.attachments import locate_attachment
from npu_assets.text.tasks import read_tasks
from npu_runner.transcription import cut_windows, decode_recording, list_text_tokens

CASES, FIRST_WINDOW = "cases.json", "first_window.npy"
SCORED_RECORDINGS, SCORED_TOKENS = 32, 64

_PLAYED_RECORDINGS = 12

Case = dict[str, Any]


def digest_sound(samples: Samples) -> str:
    """Identify a recording by its samples, whatever its file is called."""
    return hashlib.sha256(samples.tobytes()).hexdigest()


def _list_tasks(tasks: Path) -> Iterator[tuple[Recording, Case]]:
    for place, task in read_tasks(tasks).items():
        if not task.audio or task.choices or task.constrained:
            raise BuildError(
                f'{place}: a speech model\'s task has "audio", and a transcript as "equals" or a'
                ' part of it as "contains".'
            )
        case = task.judges | {"line": int(place.rpartition(":")[2]), "prompt": task.audio}
        transcript = task.equals if isinstance(task.equals, str) else None
        yield Recording(task.audio, locate_attachment(task.audio, tasks), transcript), case


def list_cases(data: Path | None, tasks: Path | None) -> list[tuple[Recording, Case | None]]:
    """List the recordings to evaluate on, each with its task if it has one."""
    recordings = list_recordings(data) if data else []
    if len(recordings) > MOST_RECORDINGS:
        raise BuildError(f"{data} has over {MOST_RECORDINGS} recordings. Keep a sample of them.")
    return [*((each, None) for each in recordings), *(_list_tasks(tasks) if tasks else ())]


def transcribe_in_float(
    *, checkpoint: Path, data: Path | None, tasks: Path | None, threads: int = 1, output: Path
) -> None:
    """Write the float model's transcript of each recording of `data`, and of each of `tasks`."""
    output.mkdir()
    model, cases = FloatWhisper(checkpoint), []
    tokenizer = read_tokenizer(checkpoint, model.prompting)
    for number, (recording, task) in enumerate(track(list_cases(data, tasks), "Transcribing")):
        samples, is_scored = read_sound(recording.path), number < SCORED_RECORDINGS
        with threadpool_limits(threads):
            windows = list(decode_recording(model, samples, keep_logits=is_scored))
        first_window, digest = cut_windows(samples)[0], digest_sound(samples)
        if is_scored:
            np.save(output / f"{number}.npy", np.stack(windows[0].logits[: SCORED_TOKENS + 1]))
        media = [f"{number}.mp3"] if number < _PLAYED_RECORDINGS else []
        for name in media:
            (output / name).write_bytes(encode_mp3(first_window))
        if not number:
            np.save(output / FIRST_WINDOW, first_window)
        cases.append(
            {
                "name": recording.name,
                "media": media,
                "sha256": digest,
                "transcript": recording.transcript,
                "task": task and task | {"digest": files.digest([digest, task | {"line": 0}])},
                "prompt": windows[0].prompt,
                "tokens": windows[0].tokens[:SCORED_TOKENS],
                "text": tokenizer.decode(list_text_tokens(windows, model.prompting)).strip(),
            }
        )
    files.write_json(output / CASES, {"cases": cases})
