"""The recordings to calibrate or evaluate on: a sound file, a folder of them, or tasks."""

import csv
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.config.model_files import sample_files
from npu_assets.media.sound import Samples, read_sound
from npu_assets.text.examples import MAX_TEXT_BYTES, read_json_lines
from npu_runner.transcription import cut_windows

MOST_RECORDINGS = 1000
CALIBRATION_WINDOWS = 12

_SUFFIXES = (
    *(".3gp", ".aac", ".aif", ".aiff", ".amr", ".au", ".caf", ".flac", ".m4a", ".mka", ".mkv"),
    *(".mov", ".mp3", ".mp4", ".oga", ".ogg", ".opus", ".w64", ".wav", ".weba", ".webm", ".wma"),
)
_TRANSCRIPT_COLUMNS = ("transcription", "transcript", "sentence", "text")


@dataclass(frozen=True)
class Recording:
    """A recording is a sound file, with its true transcript if that is known."""

    name: str
    path: Path
    transcript: str | None = None


def _read_rows(table: Path) -> Iterator[Any]:
    if table.suffix == ".jsonl":
        return (row for _, row in read_json_lines(table))
    text = files.read_text(table, MAX_TEXT_BYTES)
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    return csv.DictReader(io.StringIO(text), delimiter=delimiter)


def _read_metadata(table: Path) -> Iterator[tuple[Path, str]]:
    """Yield the files and transcripts of a table in the form of Hugging Face's AudioFolder."""
    for row in _read_rows(table):
        cells = {str(k).strip().lower(): v for k, v in row.items()} if isinstance(row, dict) else {}
        column = next((name for name in _TRANSCRIPT_COLUMNS if name in cells), None)
        if not (column and cells.get("file_name")):
            raise BuildError(f"{table} needs file_name and transcription in each row. Add them.")
        path = table.parent / str(cells["file_name"]).strip().replace("\\", "/")
        if not path.is_file():
            raise BuildError(f"{table} names {path}, which is not there. Correct or remove it.")
        yield path, str(cells[column] or "")


def _read_transcript(sound: Path, listed: str | None = None) -> str | None:
    beside = sound.with_suffix(".txt")
    return files.read_text(beside, MAX_TEXT_BYTES) if beside.is_file() else listed


def list_recordings(source: Path) -> list[Recording]:
    """List a sound file, or those below a folder, with the transcripts that lie beside them."""
    if not source.is_dir():
        return [Recording(source.name, source, _read_transcript(source))]
    present = sample_files(source)
    tables = (path for path in present if path.name in ("metadata.csv", "metadata.jsonl"))
    listed = dict(pair for table in tables for pair in _read_metadata(table))
    if outside := listed.keys() - present:
        raise BuildError(f"{min(outside)} is not among the files of {source}. Move it there.")
    recordings = [
        Recording(str(path.relative_to(source)), path, _read_transcript(path, listed.get(path)))
        for path in present
        if path in listed or path.suffix.lower() in _SUFFIXES
    ]
    if not recordings:
        raise BuildError(f"{source} holds no sound file. Give it some, such as .wav or .mp3.")
    return recordings


def _spread(count: int, most: int) -> list[int]:
    return sorted({count * number // most for number in range(most)})


def choose_for_calibration(source: Path) -> list[Recording]:
    """Return the few recordings that calibration hears, from all over the folder."""
    recordings = list_recordings(source)
    return [recordings[index] for index in _spread(len(recordings), CALIBRATION_WINDOWS)]


def read_calibration_windows(source: Path) -> list[Samples]:
    """Return the windows to calibrate on, spread over the chosen recordings."""
    chosen, windows = choose_for_calibration(source), list[Samples]()
    for recording in chosen:
        own = cut_windows(read_sound(recording.path))
        share = _spread(len(own), CALIBRATION_WINDOWS // len(chosen))
        windows += (own[index].copy() for index in share)
    return windows
