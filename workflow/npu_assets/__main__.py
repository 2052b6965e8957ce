"""`python -m npu_assets` runs the `npu-assets` command."""

import sys

from npu_assets.cli import main

sys.exit(main())
