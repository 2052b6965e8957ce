"""Check this kit's bundle on this machine, offline, and write a result to take back."""

import argparse
import hashlib
import json
import sys
import sysconfig
import zipfile
from pathlib import Path
from typing import Any

import device_agent

KIT = Path(__file__).resolve().parent


def _unpack_wheels(kit: dict[str, Any]) -> dict[str, str]:
    """Unzip the wheels, since boards often have no pip. Return the environment that uses them."""
    version = "{}.{}".format(*sys.version_info)
    platform = sysconfig.get_platform().replace("-", "_")
    if platform != kit["platform"] or version not in kit["wheels"]:
        print(
            f"The kit has wheels for {kit['platform']} with Python {', '.join(kit['wheels'])}, and"
            f" this is {platform} with Python {version}. Trying the installed packages."
        )
        return {}
    site = KIT / "site" / version
    for name in kit["wheels"][version]:
        with zipfile.ZipFile(KIT / name) as wheel:
            wheel.extractall(site)
    sys.path.insert(0, str(site))
    return {"PYTHONPATH": str(site)}


def main() -> int:
    """Run the kit's checks, write their results, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=KIT / "result.json")
    parser.add_argument("--performance-mode", action="append", help="time this mode; repeatable")
    parser.add_argument("--emulator", action="store_true", help="accept the x86 emulator")
    parser.add_argument("--timeout", type=float, default=3600, help="seconds for each check")
    args = parser.parse_args()
    kit = json.loads((KIT / "kit.json").read_bytes())
    job = kit["job"]
    for name, digest in {**job["files"], **kit["wheel_hashes"]}.items():
        if device_agent.sha256(KIT / name) != digest:
            sys.exit(f"error: {name} is missing or damaged. Copy the whole kit again.")
    env = _unpack_wheels(kit)
    flags = [f"--performance-mode={m}" for m in args.performance_mode or kit["performance_modes"]]
    flags += ["--emulator"] if args.emulator else []
    runs, passed = [], True
    for words in job["commands"]:
        print(f"Running {words[0]}", flush=True)
        run = device_agent.run_script(KIT, words + flags, job["settings"], args.timeout, env)
        runs.append(run)
        for check in run["checks"]:
            print(f"{check['status']:8}{check['name']}: {ascii(check['detail'])[1:-1]}")
        if not run["finished"]:
            print(f"failed  {words[0]} did not finish. Its last output: {run['log'][-500:]!a}")
        passed &= run["finished"] and all(c["status"] != "failed" for c in run["checks"])
    result = {
        "format_version": 1,
        "job_sha256": hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest(),
        "emulator": args.emulator,
        "facts": device_agent.probe(job["packages"]),
        "runs": runs,
    }
    args.output.write_text(json.dumps(result, indent=2), encoding="utf-8")
    print(f"{'Passed' if passed else 'Failed'}. Take {args.output.name} back to the build host.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
