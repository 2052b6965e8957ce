"""Each runtime has one driver here. A driver imports no other runtime than its own."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads this on import
