"""A failure that holds one of QNN's error numbers gets advice added."""

import re

_ADVICE = {
    1002: "the NPU is out of memory. Close other programs that use it, or build with a shorter"
    " context_length, fewer bits or a smaller model. With several contexts, set"
    " runtime.htp_reused_io_limit_mb.",
    1008: "the NPU could not be set up. Check that `chip` is this device's chip, that its NPU"
    " driver is current, and that ADSP_LIBRARY_PATH holds the runtime's own Skel libraries.",
    5000: "the runtime is older than the compiler, or the binaries are for another chip. Upgrade"
    " the device's QAIRT or onnxruntime-qnn to the versions in manifest.json.",
    5005: "the binaries do not suit this NPU, most likely because they are for another chip or"
    " declare more VTCM than it has. Set `chip` to the device's own, and build again.",
    30010: "the runtime cannot use this binary. Compile for the device's chip with a QAIRT no"
    " newer than the device's, and take all QNN libraries from one release.",
}
_CODE = re.compile(
    r"(?:err(?:or)?|code|status|result)[\s:=(]+(0x[0-9a-f]+|\d+)\b(?!\.\d)", re.IGNORECASE
)


def add_advice(fault: str, log: str = "") -> str:
    """Return `fault`, with advice for each known QNN error number in it or in `log`."""
    text = f"{fault}\n{log}"
    codes = (int(code, 16 if "x" in code.lower() else 10) for code in _CODE.findall(text))
    known = [code for code in dict.fromkeys(codes) if code in _ADVICE]
    advice = (f" QNN error {code}: {_ADVICE[code]}" for code in known)
    return fault + "".join(sentence for sentence in advice if sentence not in fault)
