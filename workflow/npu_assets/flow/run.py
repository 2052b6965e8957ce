"""A run of the workflow keeps other runs out of its folder, and sums up at the end."""

import atexit
import fcntl
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

from npu_assets.base import progress
from npu_assets.base.errors import DISK_FULL, BuildError
from npu_assets.bundle.headline import explain_verdict, summarize_findings
from npu_assets.bundle.publish import is_stale
from npu_assets.bundle.results import read_report, write_unbuilt
from npu_assets.flow.keys import Result
from npu_assets.flow.pins import BUILD, LOGS
from npu_assets.flow.runner import INTERRUPTED, is_full
from npu_assets.flow.terminal import Terminal

_EVENTS = BUILD / ".running"
_MOST_DETAILED, _MOST_LINES = 3, 14


def _locate_report(name: str) -> Path:
    return Path(f"reports/{name}/validation.json")


def lock_folder() -> None:
    """Lock the working directory until the process ends, when the kernel frees the lock."""
    BUILD.mkdir(exist_ok=True)
    descriptor = os.open(BUILD / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise BuildError(
            f"Another build is running in {Path.cwd()}. Wait for it, or use another folder."
        ) from None


def _report_unbuilt(name: str, cause: str) -> None:
    from npu_assets.report.page import write_unbuilt_page  # only a failed build needs Jinja here

    write_unbuilt(_locate_report(name), cause)
    write_unbuilt_page(_locate_report(name))


class Run:
    """A run is one invocation of Snakemake. It does nothing until `start`, as in a dry run."""

    def __init__(self) -> None:
        self.is_building = self.refused = False
        self.terminal = Terminal()
        self.new_targets: set[str] = set()
        self._gates: dict[str, Result] = {}
        self._copies: dict[str, Result] = {}

    def start(self, *, only_touch: bool) -> None:
        """Take the folder's lock and start showing progress."""
        lock_folder()
        LOGS.mkdir(exist_ok=True)
        self._home = Path.cwd()  # with -d, Snakemake leaves it again before the process ends
        _EVENTS.write_bytes(b"")
        os.environ[progress.EVENTS] = str(_EVENTS.absolute())
        os.environ.pop(progress.JOB, None)
        self.terminal.open(_EVENTS.absolute())
        atexit.register(self._close)
        signal.signal(signal.SIGTERM, self.terminal.terminate)  # until Snakemake sets its own
        self.is_building = not only_touch

    @contextmanager
    def report_refusal(self, name: str, pattern: str) -> Iterator[None]:
        """Replace an entry's report if planning fails, so that no stale pass remains."""
        try:
            yield
        except BuildError as error:
            is_gated = not pattern.startswith(("twins/", "kits/"))
            if self.is_building and is_gated and _locate_report(name).parent.exists():
                _report_unbuilt(name, str(error))
            raise

    def watch(self, results: Sequence[Result]) -> None:
        """Note the gates and published copies among `results`, for the closing summary."""
        for result in results:
            if result.settings.kind == "gate" and not result.plan.device:
                self._gates[result.plan.name] = result
            elif result.settings.kind == "copy":
                self._copies[result.plan.target] = result

    def _close(self) -> None:
        self.terminal.close()
        seen_from = min(
            Path(os.path.relpath(self._home)), Path(self._home), key=lambda path: len(path.parts)
        )
        with chdir(self._home):
            _EVENTS.unlink(missing_ok=True)
            if self.refused:
                return
            for line in self._sum_up(seen_from) if self.is_building else self._clean_up_touch():
                print(line, file=sys.stderr)

    def _clean_up_touch(self) -> Iterator[str]:
        for path in map(Path, self.new_targets):
            if path.is_file() and not path.stat().st_size:
                path.unlink()  # Snakemake's stand-in for a log that is not there
        yield "Only file times were set: nothing was built or checked. Run again without --touch."

    def _list_published(self) -> list[str]:
        return [target for target, copy in self._copies.items() if not is_stale(Path(copy.path))]

    def _describe_verdict(self, name: str, seen_from: Path) -> Iterator[str]:
        report = read_report(_locate_report(name))
        if len(self._gates) <= _MOST_DETAILED:
            for check in report.checks:
                if check.status in ("not_run", "warning"):
                    yield f"{name}: {check.status.replace('_', ' ')}: {check.name}: {check.detail}"
        page, made = _locate_report(name).with_name("report.html"), f"assets/{name}"
        is_out = report.verdict != "failed" and made in self._list_published()
        where = f" The bundle is {seen_from / made}." if is_out else ""
        said = f"{explain_verdict(report)} {summarize_findings(report)}".strip()
        yield f"{name}: verdict {report.verdict}. {said} See {seen_from / page}.{where}"

    def _sum_up(self, seen_from: Path) -> Iterator[str]:
        failures = self.terminal.failures
        owners: dict[str, list[str]] = {}
        told: set[str] = set()
        others = [target for target in self._list_published() if not target.startswith("assets/")]
        if others:
            yield f"Up to date: {', '.join(str(seen_from / target) for target in others)}."
        for name, gate in self._gates.items():
            failed = [result.key for result in gate.walk_upstream() if result.key in failures]
            told.update(failed)
            if failed:  # steps that read one faulty input fail together; the first tells why
                owners.setdefault(failures[failed[0]], []).append(name)
            with suppress(BuildError, OSError):
                if failed and (failed != [gate.key] or failures[gate.key] == DISK_FULL):
                    _report_unbuilt(name, failures[failed[0]])
                if failed or not is_stale(Path(gate.path)):
                    yield from self._describe_verdict(name, seen_from)
        for key in failures.keys() - told:
            owners.setdefault(failures[key], [])
        if self.terminal.interrupted:
            owners[INTERRUPTED] = []
        elif not owners and self.terminal.engine_errors:
            first = "\n".join(self.terminal.engine_errors[0].splitlines()[-_MOST_LINES:])
            owners[DISK_FULL if is_full(BUILD) else first] = []
        for cause, names in owners.items():
            whose = f"{', '.join(names)}: " if names and len(self._gates) > 1 else ""
            yield f"error: {whose}{cause}".replace("See reports/", f"See {seen_from / 'reports'}/")
