"""The programs in a README, run as its reader would run them."""

import re
import subprocess
import sys


def run_python_programs(folder, *arguments, timeout=600):
    """Return the last line that each prints."""
    printed = []
    for program in re.findall(
        r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL
    ):
        command = [sys.executable, "-c", program, *map(str, arguments)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=timeout)
        assert done.returncode == 0, done.stderr
        printed.append(done.stdout.splitlines()[-1])
    return printed
