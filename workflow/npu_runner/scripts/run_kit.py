"""Check this kit's bundle on this machine, offline, and write a result to take back."""

import sys
from pathlib import Path

from npu_runner.kit import run_kit

if __name__ == "__main__":
    sys.exit(run_kit(Path(__file__).resolve().parent))
