"""Stand-ins for the QAIRT SDK's programs: stand_in_sdk.py PROGRAM ARGUMENT...

Each accepts only the flags that Qualcomm documents, and notes its call in calls.jsonl at the SDK's
root. The last of the chain hands over the SDK's `result.bin`, which the test supplies.
"""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path

HOST = "x86_64-linux-clang"
QUANTIZING = (
    "input_list act_bitwidth weights_bitwidth bias_bitwidth"
    " !use_per_channel_quantization !use_per_row_quantization"
)
FLAGS = {
    "qairt-converter": "input_network output_path float_bitwidth",
    "qairt-quantizer": f"input_dlc output_dlc {QUANTIZING}",
    "qnn-onnx-converter": (
        f"input_network output_path float_bitwidth preserve_io !float_fallback {QUANTIZING}"
    ),
    "qnn-model-lib-generator": "c b t o",
    "qnn-context-binary-generator": "backend model dlc_path config_file output_dir binary_file",
}
READ = ("input_network", "input_dlc", "input_list", "c", "b", "backend", "model", "dlc_path")


def install(sdk, binary):
    for folder in ("bin", "lib"):
        (sdk / folder / HOST).mkdir(parents=True)
    for name in ("Htp", "HtpNetRunExtensions", "ModelDlc"):
        (sdk / "lib" / HOST / f"libQnn{name}.so").touch()
    for name in FLAGS:
        path = sdk / "bin" / HOST / name
        path.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{__file__}" {name} "$@"\n')
        path.chmod(0o755)
    shutil.copy(binary, sdk / "result.bin")


def main(program, *words):
    parser = argparse.ArgumentParser(program, allow_abbrev=False)
    for flag in FLAGS[program].split():
        name = flag.lstrip("!")
        action = "store_true" if flag != name else "store"
        parser.add_argument(f"-{name}" if len(name) == 1 else f"--{name}", action=action)
    given = {key: value for key, value in vars(parser.parse_args(words)).items() if value}
    assert all(Path(given[key]).is_file() for key in READ if key in given), given
    sdk = Path(os.environ["QNN_SDK_ROOT"])
    assert os.environ["PYTHONPATH"] == str(sdk / "lib/python")
    assert os.environ["LD_LIBRARY_PATH"].startswith(str(sdk / "lib" / HOST))
    if "input_list" in given:
        lines = Path(given["input_list"]).read_text().splitlines()
        given["samples"] = [
            {
                name: Path(path).stat().st_size
                for name, path in (w.split(":=") for w in line.split())
            }
            for line in lines
        ]
    if "config_file" in given:
        extension = json.loads(Path(given["config_file"]).read_text())["backend_extensions"]
        assert Path(extension["shared_library_path"]).is_file()
        given["htp"] = json.loads(Path(extension["config_file_path"]).read_text())
        shutil.copy(sdk / "result.bin", Path(given["output_dir"], given["binary_file"] + ".bin"))
    elif "o" in given:
        Path(given["o"], given["t"]).mkdir()
        Path(given["o"], given["t"], f"lib{Path(given['c']).stem}.so").write_text("library")
    else:
        result = Path(given.get("output_path") or given["output_dlc"])
        for path in {result, result.with_suffix(".bin") if result.suffix == ".cpp" else result}:
            path.write_text(program)
    with (sdk / "calls.jsonl").open("a") as log:
        print(json.dumps([program, given]), file=log)


if __name__ == "__main__":
    main(*sys.argv[1:])
