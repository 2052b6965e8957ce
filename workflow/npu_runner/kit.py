"""A kit checks its bundle on the machine that it was carried to, with the wheels that it holds."""

import argparse
import hashlib
import json
import sys
import sysconfig
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from npu_runner import agent


def digest_job(job: Mapping[str, Any]) -> str:
    """Return the SHA-256 that ties a kit's result to the job that it ran."""
    return hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()


def _parse_arguments(folder: Path) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--output", type=Path, default=folder / "result.json")
    parser.add_argument("--performance-mode", action="append", help="time this mode; repeatable")
    parser.add_argument("--emulator", action="store_true", help="accept the x86 emulator")
    parser.add_argument("--timeout", type=float, default=3600, help="seconds for each check")
    return parser.parse_args()


def _unpack_wheels(folder: Path, kit: Mapping[str, Any]) -> dict[str, str]:
    """Unzip the wheels, since boards often have no pip. Return the environment that uses them."""
    version = "{}.{}".format(*sys.version_info)
    platform = sysconfig.get_platform().replace("-", "_")
    if platform != kit["platform"] or version not in kit["wheels"]:
        print(
            f"The kit has wheels for {kit['platform']} with Python {', '.join(kit['wheels'])}, and"
            f" this is {platform} with Python {version}. Trying the installed packages."
        )
        return {}
    site = folder / "site" / version
    for name in kit["wheels"][version]:
        with zipfile.ZipFile(folder / name) as wheel:
            wheel.extractall(site)
    sys.path.insert(0, str(site))
    return {"PYTHONPATH": str(site)}


def _print_run(script: str, run: Mapping[str, Any]) -> None:
    for check in run["checks"]:
        print(f"{check['status']:8}{check['name']}: {ascii(check['detail'])[1:-1]}")
    if not run["finished"]:
        print(f"failed  {script} did not finish. Its last output: {run['log'][-500:]!a}")


def _has_passed(run: Mapping[str, Any]) -> bool:
    return run["finished"] and all(check["status"] != "failed" for check in run["checks"])


def run_kit(folder: Path) -> int:
    """Run the checks of the kit in `folder`, write their results, and return the exit status."""
    args = _parse_arguments(folder)
    kit = json.loads((folder / "kit.json").read_bytes())
    job = kit["job"]
    for name, digest in {**job["files"], **kit["wheel_hashes"]}.items():
        if agent.hash_file(folder / name) != digest:
            sys.exit(f"error: {name} is missing or damaged. Copy the whole kit again.")
    env = _unpack_wheels(folder, kit)
    flags = [f"--performance-mode={m}" for m in args.performance_mode or kit["performance_modes"]]
    if args.emulator:
        flags.append("--emulator")
    runs = []
    for words in job["commands"]:
        print(f"Running {words[0]}", flush=True)
        runs.append(agent.run_script(folder, words + flags, job["settings"], args.timeout, env))
        _print_run(words[0], runs[-1])
    result = {
        "format_version": 1,
        "job_sha256": digest_job(job),
        "emulator": args.emulator,
        "facts": agent.probe(job["packages"]),
        "runs": runs,
    }
    args.output.write_text(json.dumps(result, indent=2), encoding="utf-8")
    passed = all(map(_has_passed, runs))
    print(f"{'Passed' if passed else 'Failed'}. Take {args.output.name} back to the build host.")
    return 0 if passed else 1
