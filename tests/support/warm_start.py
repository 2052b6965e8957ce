"""Running Snakemake in a fork of a process that has already imported it.

A cold start takes two seconds, which is most of what a build of a toy costs. The fork is a process
of its own, and runs the real Snakefile, whose steps all start cold. Tests of starting, installing
and signals use `Project.run`, which starts everything cold.
"""

import atexit
import functools
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from npu_assets.base.resources import PACKAGE
from npu_assets.flow import fingerprint

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["snakemake.cli", "snakemake.api", "npu_assets.flow.directives"])


@functools.cache
def _parse_sources():
    """Each new project would parse the same unchanged modules for its fingerprints."""
    return {path: fingerprint.parse_source(path) for path in PACKAGE.parent.rglob("*.py")}


def _become_snakemake(arguments, folder, env, log, sources):
    parse = fingerprint.parse_source
    fingerprint.parse_source = functools.wraps(parse)(lambda path: sources.get(path) or parse(path))
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    with Path(log).open("a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.argv = ["snakemake", *arguments]
    try:
        runpy.run_module("snakemake", run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()  # a fork leaves without them, and the workflow sums up in one


def run_snakemake(arguments, folder, env, timeout):
    """Work like `subprocess.run`, with both streams in `.stdout`."""
    arguments = [str(argument) for argument in arguments]
    with tempfile.NamedTemporaryFile("r") as log:
        given = arguments, folder, env, log.name, _parse_sources()
        fork = FORKS.Process(target=_become_snakemake, args=given)
        fork.start()
        fork.join(timeout)
        if fork.is_alive():
            fork.kill()
            raise subprocess.TimeoutExpired(arguments, timeout, log.read())
        return subprocess.CompletedProcess(arguments, fork.exitcode, log.read())
