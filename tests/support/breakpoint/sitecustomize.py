"""With this folder on PYTHONPATH, one process of a build halts at a chosen point.

BREAKPOINT holds a rule, a glob pattern and the matches to ignore. A process of that rule
that sees a new match makes the file `halted-<its id>`, and waits to be killed. An empty rule means
Snakemake itself. It looks before each of the `FILE_OPERATIONS`, so no step ends unseen.
"""

import json
import os
import sys
import threading
from pathlib import Path

RULE, PATTERN, KNOWN = json.loads(os.environ["BREAKPOINT"])
FOLDER = Path.cwd()
FILE_OPERATIONS = {"open", "os.chmod", "os.link", "os.remove", "os.rename", "shutil.rmtree"}
halting = threading.Lock()


def halt_at_point(event, _):
    if event not in FILE_OPERATIONS:
        return
    rule = os.environ.get("NPU_ASSETS_JOB", "build//").split("/")[1]
    is_reached = rule == RULE and any(str(path) not in KNOWN for path in FOLDER.glob(PATTERN))
    if is_reached and halting.acquire(blocking=False):
        (FOLDER / f"halted-{os.getpid()}").touch()
        threading.Event().wait()


sys.addaudithook(halt_at_point)
