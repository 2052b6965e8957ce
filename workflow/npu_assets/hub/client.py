"""The qai-hub client, made patient: it outlasts outages, and submits no job twice."""

import configparser
import re
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import qai_hub
import requests
import urllib3
from qai_hub import api_utils
from qai_hub.client import RateLimitedError
from qai_hub.public_rest_api import APIException

from npu_assets.base import files, progress
from npu_assets.base.errors import BuildError
from npu_assets.hub.journal import Journal

T = TypeVar("T")
Job = Any
"""qai-hub is untyped here. These name its classes in signatures."""
Model = Any

GET_A_TOKEN = (
    "Sign in at https://workbench.aihub.qualcomm.com, copy the API token from your account's"
    " settings, and run `qai-hub configure --api_token TOKEN`."
)
_TRANSIENT = (
    qai_hub.InternalError,
    RateLimitedError,
    requests.RequestException,
    urllib3.exceptions.HTTPError,
    ConnectionError,
    TimeoutError,
)
_LONGEST_PAUSE_SECONDS = 30
_RECENT_JOBS = 100


def read_settings() -> Any:
    """Return the client's `ClientConfig`, from ~/.qai_hub/client.ini or $QAIHUB_CLIENT_INI."""
    path = api_utils.get_config_path()
    try:
        settings = api_utils.load_default_api_config()
    except FileNotFoundError:
        raise BuildError(f"There is no AI Hub token ({path} is missing). {GET_A_TOKEN}") from None
    except (APIException, configparser.Error, ValueError):  # their words can quote the token
        raise BuildError(f"{path} is incomplete or damaged. {GET_A_TOKEN}") from None
    if not re.fullmatch(r"[!-~]+", settings.api_token):
        raise BuildError(f"{path} holds no valid AI Hub token. {GET_A_TOKEN}")
    return settings


def _generate_backoff_delays() -> Iterator[float]:
    pause = 0.2
    while True:
        yield pause
        pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)


@contextmanager
def temporary_files_in(folder: Path) -> Iterator[None]:
    """Make a scratch folder inside `folder` the temp folder, for as long as the block lasts.

    The client stages transfers in the system's temp folder, and leaves uploads there.
    """
    folder.mkdir(parents=True, exist_ok=True)
    before = tempfile.tempdir
    with tempfile.TemporaryDirectory(dir=folder.absolute()) as tempfile.tempdir:
        try:
            yield
        finally:
            tempfile.tempdir = before


class Hub:
    """This client of AI Hub retries through outages, and keeps the token out of its errors.

    `patience` is how many seconds an outage may last, beyond the client's own retries.
    """

    def __init__(self, patience: float = 900) -> None:
        settings = read_settings()
        self._token, self._patience = settings.api_token, patience
        settings.verbose = False
        self.client = qai_hub.Client(settings)

    def _describe_error(self, error: Exception) -> str:
        """Word an error on one line, without the client's frame, the token or a URL's query."""
        text = re.sub(r"\?\S+|[\u2500-\u257f]", "", str(error).replace(self._token, "***"))
        return " ".join(text.split()).rstrip(".") or type(error).__name__

    def call(self, activity: str, request: Callable[[], T]) -> T:
        """Return `request()`, which must be safe to repeat. `activity` is like "find the job"."""
        deadline, pauses = time.monotonic() + self._patience, _generate_backoff_delays()
        while True:
            try:
                return request()
            except _TRANSIENT as error:
                said = self._describe_error(error)
                if time.monotonic() >= deadline:
                    raise BuildError(
                        f"AI Hub is unavailable, so it could not {activity}: {said}. Run again"
                        " later; jobs that were submitted will be taken up."
                    ) from None
                progress.say(f"  AI Hub could not {activity} ({said}); trying again")
                time.sleep(next(pauses))
            except (qai_hub.Error, APIException) as error:
                said = self._describe_error(error)
                if re.search("authenticat|API token", said):
                    raise BuildError(f"AI Hub refuses the token. {GET_A_TOKEN}") from None
                raise BuildError(f"AI Hub could not {activity}: {said}.") from None

    def find_device(self, name: str) -> Any:
        """Return the device that AI Hub calls `name`."""
        if not self.call("list its devices", lambda: self.client.get_devices(name)):
            raise BuildError(f"AI Hub has no device '{name}'. `qai-hub list-devices` lists them.")
        return qai_hub.Device(name)

    def find_job(self, job_id: str) -> Job:
        """Return the job that has this id."""
        return self.call(f"find the job {job_id}", lambda: self.client.get_job(job_id))

    def list_recent_jobs(self) -> list[Any]:
        """Return summaries of the newest jobs that the account can see."""
        return list(self.call("list jobs", lambda: self.client.get_job_summaries(0, _RECENT_JOBS)))

    def submit(self, journal: Journal, label: str, name: str, send: Callable[[str], Job]) -> Job:
        """Return the job that `journal` has for `label`, or submit one with `send(job name)`.

        The name gets a unique ending that is journalled first, so the job is found even if the
        process died before it learnt the id. A job whose failure was reported is replaced.
        """
        known = journal.record.jobs.get(label)
        if known and known not in journal.record.failed:
            return self.find_job(known)

        def attempt() -> Job:
            if unique := journal.record.intended.get(label):
                if sent := [
                    summary for summary in self.list_recent_jobs() if summary.name == unique
                ]:
                    return self.client.get_job(sent[-1].job_id)
            else:
                unique = f"{name} {secrets.token_hex(4)}"
                journal.intend(label, unique)
            return send(unique)

        with temporary_files_in(journal.path.parent):
            job = self.call(f"take the job {name}", attempt)
        journal.note(label, job.job_id)
        progress.say(f"  submitted {name}: {job.url}")
        return job

    def wait(self, jobs: Sequence[Job], journal: Journal | None = None) -> list[Job]:
        """Return `jobs`, fetched anew, once all have succeeded; else give each failure's reason."""
        failures = []
        for job in jobs:
            pauses, shown = _generate_backoff_delays(), None
            while not (status := self.call(f"report on {job.job_id}", job.get_status)).finished:
                if status.code != shown:
                    progress.say(f"  waiting for {job.name} ({status.code.lower()}): {job.url}")
                    shown = status.code
                time.sleep(next(pauses))
            if status.failure:
                reason = (status.message or "AI Hub gives no reason").strip().rstrip(".")
                failures.append(f"The AI Hub job {job.name} failed: {reason}. See {job.url}")
                if journal:
                    journal.note_failure(job.job_id)
        if failures:
            retry = ["Running again submits only what failed once more."] if journal else []
            raise BuildError("\n".join(failures + retry))
        # Only a job that is fetched anew is sure to have its result.
        return [self.find_job(job.job_id) for job in jobs]

    def find_target_model(self, job: Job) -> Model:
        """Return the model that a compile or link job made. `job` comes from `wait`."""
        model = self.call(f"find the result of {job.job_id}", job.get_target_model)
        if model is None:
            raise BuildError(f"The AI Hub job {job.name} left no model. See {job.url}")
        return model

    def download(self, job: Job, target: Path) -> None:
        """Write the model that `job` made to exactly `target`, whole or not at all."""
        model = self.find_target_model(job)
        progress.say(f"  downloading {target.name}")
        with files.staged(target) as draft, temporary_files_in(draft.parent):
            stem = str(draft.absolute().with_name("model"))  # the client adds an extension
            Path(self.call(f"send {target.name}", lambda: model.download(stem))).replace(draft)
