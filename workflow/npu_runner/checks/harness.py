"""Every check script has this command line. Importing it needs only the standard library."""

import argparse
import ctypes
import json
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npu_runner.results import Check, judge

NOT_TIMED = "An emulator's timing says nothing about a device."

_PR_SET_PDEATHSIG, _SIGKILL = 1, 9


@dataclass(frozen=True)
class Job:
    """A job tells a check script which bundle to run, and with what settings."""

    bundle: Path
    recorded: Path | None
    settings: dict[str, Any]
    emulator: bool
    performance_modes: list[str]


def describe_error(error: Exception) -> str:
    """Return an exception's message, or its type if it has none."""
    return str(error).strip() or type(error).__name__


def _read_performance_mode(bundle: Path) -> str:
    """Return the performance mode that the bundle ships with."""
    with suppress(OSError, KeyError):
        manifest = json.loads((bundle / "manifest.json").read_bytes())
        return str(manifest["settings"]["runtime"]["htp_performance_mode"])
    return "burst"


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--recorded", type=Path, help="a folder of results to compare with")
    parser.add_argument("--settings", type=Path, help="a JSON file of prompts and limits")
    parser.add_argument("--output", type=Path, help="write the checks here, as JSON")
    parser.add_argument("--emulator", action="store_true", help="accept the x86 emulator")
    parser.add_argument("--performance-mode", action="append", help="time this mode; repeatable")
    return parser.parse_args()


def _make_job(args: argparse.Namespace) -> Job:
    modes = args.performance_mode or [_read_performance_mode(args.bundle)]
    return Job(
        bundle=args.bundle.resolve(),
        recorded=args.recorded and args.recorded.resolve(),
        settings=json.loads(args.settings.read_bytes()) if args.settings else {},
        emulator=args.emulator,
        performance_modes=list(dict.fromkeys(modes)),
    )


def main(run_checks: Callable[[Job], Iterable[Check]]) -> int:
    """Run the checks and return the exit status. Each is saved at once, in case of a crash."""
    args = _parse_arguments()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, _SIGKILL)  # never hold the NPU as an orphan
    done: list[Check] = []

    def save(*, finished: bool) -> None:
        if args.output:
            document = {"format_version": 1, "finished": finished, "checks": done}
            draft = args.output.with_suffix(".partial")
            draft.write_text(json.dumps(document), encoding="utf-8")
            draft.replace(args.output)

    def report(check: Check) -> None:
        done.append(check)
        print(f"{check['status']:8}{check['name']}: {check['detail']}", flush=True)
        save(finished=False)

    try:
        for check in run_checks(_make_job(args)):
            report(check)
    except Exception as error:  # the runtimes' exceptions share no narrower base
        if args.output:
            traceback.print_exc()
        report(judge("run", [describe_error(error)], ""))
    save(finished=True)
    return 1 if any(check["status"] == "failed" for check in done) else 0
