"""Make .venv from the hashed lock when it is missing or stale, then run a command in it."""

import fcntl
import hashlib
import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
LOCK = ROOT / "envs" / "build.txt"
PYTHON = VENV / "bin" / "python"
STAMP = VENV / "npu-assets.stamp"


def wanted_stamp() -> list[str]:
    """Digests of where the environment is (it holds absolute paths) and of what it should hold."""
    recipe = LOCK.read_bytes() + (ROOT / "pyproject.toml").read_bytes()
    return [hashlib.sha256(data).hexdigest() for data in (os.fsencode(ROOT), recipe)]


def found_stamp() -> list[str]:
    """Return the stamp of the installed environment, or nothing if there is none."""
    return STAMP.read_text().split() if PYTHON.exists() and STAMP.exists() else []


def is_current() -> bool:
    """Return whether the installed environment has the wanted stamp."""
    return found_stamp() == wanted_stamp()


def pip_index() -> list[str]:
    """The index that pip is configured with, if any; uv does not read pip's settings."""
    found = subprocess.run(
        [PYTHON, "-m", "pip", "config", "get", "global.index-url"], capture_output=True, text=True
    )
    return [url for url in (os.environ.get("PIP_INDEX_URL"), found.stdout.strip()) if url]


def create() -> None:
    """An empty environment with the locked uv, which installs the rest."""
    venv.create(VENV, clear=True, symlinks=True, with_pip=True)
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as uv_only:
        uv_only.writelines(re.findall(r"^uv==.*\n(?: +--hash.*\n)+", LOCK.read_text(), re.M))
        uv_only.flush()
        pip: list[str | Path] = [PYTHON, "-m", "pip", "--disable-pip-version-check", "-qq"]
        subprocess.run([*pip, "install", "--require-hashes", "-r", uv_only.name], check=True)


def install() -> None:
    """Install the locked packages, creating the environment first if necessary."""
    print(f"Installing the locked packages into {VENV}", file=sys.stderr)
    if found_stamp()[:1] != wanted_stamp()[:1]:
        create()
    STAMP.unlink(missing_ok=True)
    env = dict(zip(["UV_DEFAULT_INDEX"], pip_index(), strict=False)) | dict(os.environ)
    env["VIRTUAL_ENV"] = str(VENV)
    uv: list[str | Path] = [VENV / "bin" / "uv", "--quiet", "pip"]
    subprocess.run([*uv, "sync", "--require-hashes", "--compile", LOCK], check=True, env=env)
    editable = ["install", "--no-deps", "--no-build-isolation", "--editable", str(ROOT)]
    subprocess.run([*uv, *editable], check=True, env=env)
    STAMP.write_text("\n".join(wanted_stamp()))


def is_our_workflow(command: list[str]) -> bool:
    """Return whether the command runs Snakemake on this project's own Snakefile."""
    another = any(re.match("-s|--snakefile", word) for word in command)
    return command[0] == "snakemake" and Path.cwd() == ROOT and not another


def main(command: list[str]) -> None:
    """Bring the environment up to date, and run the command in it."""
    if not command:
        sys.exit("usage: scripts/run COMMAND [ARGUMENT ...]")
    if not is_current():
        with (ROOT / ".venv.lock").open("w") as guard:
            fcntl.flock(guard, fcntl.LOCK_EX)
            try:
                if not is_current():
                    install()
            except (subprocess.CalledProcessError, OSError):
                sys.exit(
                    "error: the environment could not be installed. Check the network and the"
                    " free disk space; on Debian and Ubuntu, install python3-venv too."
                )
    os.environ["PATH"] = f"{VENV / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    os.environ["VIRTUAL_ENV"] = str(VENV)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if is_our_workflow(command) and any(word.startswith("--configfile") for word in command):
        command = ["python", "-P", "-m", "npu_assets.flow.launch", *command[1:]]
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"error: cannot run {command[0]}: {error.strerror}.")


if __name__ == "__main__":
    main(sys.argv[1:])
