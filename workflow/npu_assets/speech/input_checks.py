"""These faults of a speech entry show in seconds, before its weights are downloaded."""

from pathlib import Path

from npu_assets.media.sound import read_sound
from npu_assets.speech.evaluation import list_cases
from npu_assets.speech.generation import read_generation
from npu_assets.speech.recordings import choose_for_calibration
from npu_assets.speech.tokenizer import read_tokenizer


def check_checkpoint(checkpoint: Path) -> None:
    """Refuse a checkpoint whose config, generation settings or tokenizer cannot be used."""
    read_tokenizer(checkpoint, read_generation(checkpoint).prompting)


def check_recordings(calibration: Path | None, data: Path | None, tasks: Path | None) -> None:
    """Refuse the first recording that a step could not decode."""
    recordings = [recording for recording, _ in list_cases(data, tasks)]
    for recording in [*recordings, *(choose_for_calibration(calibration) if calibration else ())]:
        read_sound(recording.path)
