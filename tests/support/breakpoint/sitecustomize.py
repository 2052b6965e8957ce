"""With this folder on PYTHONPATH, one process of a build halts at a chosen point.

BREAKPOINT holds a rule, a glob pattern and the matches to ignore. The first process of that rule
to see a new match writes its id to the file `halted`, and waits to be killed. An empty rule means
Snakemake itself. The audit hook runs before every operation on a file, so no point passes unseen.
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
        (FOLDER / "halting").write_text(str(os.getpid()))
        (FOLDER / "halting").rename(FOLDER / "halted")
        threading.Event().wait()


sys.addaudithook(halt_at_point)
