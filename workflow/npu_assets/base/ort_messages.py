"""ONNX Runtime's errors, without its source files and C++ signatures."""

import re

_NOISE = (
    r"\[ONNXRuntimeError\] : \d+ : \w+ : ",
    r"Load model from .*? failed:",
    r"Exception during initialization: ",
    # A place in the source, a signature up to its closing bracket, and the condition that failed.
    r"\S+\.(?:cc|cpp|h):\d+ (?:[^()]*::[^()]*\((?:[^()]|\([^()]*\))*\)(?: const)?"
    r"(?:::<lambda\(.*?\)>)*(?: \[with .*?\])?|\w+) (?:.*? was false\. )?",
    r"\[(?:Shape|Type)InferenceError\] ",
    r"Non-zero status code returned while running ",
    r"Status Message: ",
)


def format_ort_error(error: Exception) -> str:
    """Return the error's cause on one line, with no full stop, for use inside a message."""
    said = " ".join(str(error).split())
    for pattern in _NOISE:
        said = re.sub(pattern, "", said)
    return re.sub(r"\S*::\S* ?", "", said).strip().rstrip(".")
