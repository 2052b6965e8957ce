"""The ids of jobs on AI Hub, written down as they appear so that a rerun can take them up."""

from pathlib import Path

from pydantic import BaseModel, Field

from npu_assets.base import files
from npu_assets.base.formats import read_versioned

JOURNALS = Path("journals")
"""Outside build/, so that neither a failed job nor a prune takes a journal away."""


class Record(BaseModel):
    """A record is the content of one journal file."""

    format_version: int = 1
    jobs: dict[str, str] = Field(default_factory=dict)
    """From what a job is for to its id."""
    intended: dict[str, str] = Field(default_factory=dict)
    """From what a job is for to its unique name, while it is being submitted."""
    failed: list[str] = Field(default_factory=list)
    """Jobs whose failure the user has been shown. The next run replaces them."""


class Journal:
    """A journal keeps the ids of AI Hub jobs. Each change is on disk before it returns."""

    def __init__(self, path: Path) -> None:
        self.path = path
        remedy = "Restore it, or delete it to submit the jobs again."
        self.record = read_versioned(path, Record, remedy) if path.exists() else Record()

    def _save(self) -> None:
        files.write_json(self.path, self.record.model_dump())

    def intend(self, label: str, name: str) -> None:
        """Record the unique name of a job that is about to be submitted."""
        self.record.intended[label] = name
        self._save()

    def note(self, label: str, job_id: str) -> None:
        """Record the id of a submitted job, in the place of the intention to submit it."""
        self.record.jobs[label] = job_id
        self.record.intended.pop(label, None)
        self._save()

    def note_failure(self, job_id: str) -> None:
        """Record that the user has seen this job fail, so that the next run replaces it."""
        if job_id not in self.record.failed:
            self.record.failed.append(job_id)
            self._save()

    def clear(self) -> None:
        """Start afresh. Failed jobs stay listed, so that none is taken up again."""
        self.record = Record(failed=self.record.failed)
        self._save()
