"""Running AI Hub's exporter, and journalling each job as the exporter announces it."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from npu_assets.base import progress
from npu_assets.base.tools import logged, run_tool
from npu_assets.hub.client import read_settings
from npu_assets.hub.journal import Journal

_SCHEDULED = re.compile(r"Scheduled (compile|link) job \((\w+)\)")
_MILESTONE = re.compile(r"(Uploading|Linking|Waiting for|Downloaded) ")
_REDRAWN = re.compile("[█░]")


@contextmanager
def _announce_jobs() -> Iterator[dict[str, str]]:
    """Variables under which the client prints job ids, as it does only when verbose.

    Where the user's settings are quiet, the exporter gets a copy that exists in memory alone.
    """
    settings = read_settings()
    if settings.verbose:
        yield {}
        return
    keys = ("api_token", "api_url", "web_url", "default_project")
    lines = [f"{key} = {value}" for key in keys if (value := getattr(settings, key))]
    with os.fdopen(os.memfd_create("client.ini"), "w") as file:
        print("\n".join(["[api]", *lines]).replace("%", "%%"), file=file, flush=True)
        yield {"QAIHUB_CLIENT_INI": f"/proc/{os.getpid()}/fd/{file.fileno()}"}


def run_exporter(
    command: Sequence[str], variables: Mapping[str, str], scratch: Path, journal: Journal
) -> str | None:
    """Return how the exporter failed, with its last words, or `None` if it succeeded."""
    # It stages many gigabytes in the temp folder, which is often small.
    own = {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1", "TMPDIR": str(scratch.absolute())}
    token = read_settings().api_token

    def follow(raw: str) -> str | None:
        line = raw.replace(token, "***")
        if scheduled := _SCHEDULED.search(line):
            journal.note(scheduled[2], scheduled[2])
            progress.say(f"  submitted the {scheduled[1]} job {scheduled[2]}")
        elif _MILESTONE.match(line):
            progress.say(f"  {line}")
        elif line and not _REDRAWN.search(line):
            return logged(line)
        return None

    with _announce_jobs() as announcing:
        env = {**variables, **own, **announcing}
        done = run_tool(command, "Correct or remove export_command.", env=env, on_line=follow)
    return f"The exporter {done.ending}.{done.last_words}" if done.status else None
