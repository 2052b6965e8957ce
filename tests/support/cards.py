"""The programs in a README, run as its reader would run them."""

import re
import subprocess
import sys


def run_python_programs(folder, *arguments, having="", timeout=600):
    """Run those that have the given text, and return the last line that each prints."""
    printed = []
    programs = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    for program in (program for program in programs if having in program):
        command = [sys.executable, "-c", program, *map(str, arguments)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=timeout)
        assert done.returncode == 0, done.stderr
        printed.append(done.stdout.splitlines()[-1])
    return printed
