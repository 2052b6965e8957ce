"""With `compiler: qairt`, each program of the SDK's toolchain is one step."""

from pathlib import Path

import numpy as np

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.boards.interface import AS_IS, BINARY, check_fp16, read_prepared
from npu_assets.boards.qairt import programs
from npu_assets.boards.sample_split import CalibrationSettings
from npu_assets.config.chips import Chip
from npu_assets.qnn.sdk import BACKEND, DLC_LOADER, EXTENSIONS, HOST, locate_library

INPUT_LIST = "input_list.txt"
_GRAPH = "model"  # the converters name a graph after the file that they write
_DLC, _SOURCE, _WEIGHTS = f"{_GRAPH}.dlc", f"{_GRAPH}.cpp", f"{_GRAPH}.bin"
_LIBRARY = f"{HOST}/lib{_GRAPH}.so"
# The first covers convolutions only, and the second MatMul and FullyConnected.
_PER_CHANNEL = ("--use_per_channel_quantization", "--use_per_row_quantization")
_NEWEST_OPSET = 22  # that the converter of QAIRT 2.39 takes


def write_inputs(
    *, prepared: Path, precision: str, calibrating: CalibrationSettings, output: Path
) -> None:
    """Write raw samples and their list, or nothing if the model is not to be quantised.

    The SDK reads every input as float32. The list's paths are relative, since it splits at spaces.
    """
    about = read_prepared(prepared)
    output.mkdir()
    if about.precision == AS_IS or precision == "fp16":
        return
    inputs = about.model.inputs
    if spaced := [tensor.name for tensor in inputs if len(tensor.name.split()) != 1]:
        raise BuildError(f"The SDK cannot read the input name '{spaced[0]}'. Remove its spaces.")
    samples = calibrating.read_samples(inputs, precision)
    with (output / INPUT_LIST).open("w", encoding="utf-8") as listing:
        for number, sample in enumerate(samples):
            words = []
            for place, (tensor, values) in enumerate(zip(inputs, sample, strict=True)):
                name = f"{number}_{place}.raw"
                values.astype(np.float32).tofile(output / name)
                words.append(f"{tensor.name}:=inputs/{name}")
            print(*words, file=listing)


def _make_calibration_flags(
    inputs: Path, precision: str, per_channel: bool, folder: Path
) -> list[str]:
    if not (inputs / INPUT_LIST).exists():
        return []
    (folder / "inputs").symlink_to(inputs.absolute())
    return [
        *("--input_list", f"inputs/{INPUT_LIST}"),
        *("--act_bitwidth", precision.rpartition("a")[2]),
        *("--weights_bitwidth", "8", "--bias_bitwidth", "32"),
        *(_PER_CHANNEL if per_channel else ()),
    ]


def convert(
    *,
    sdk: Path,
    python: Path | None,
    route: str,
    prepared: Path,
    inputs: Path,
    chip: Chip,
    precision: str,
    per_channel: bool,
    output: Path,
) -> None:
    """Convert the ONNX model to a DLC file, or to the source of a model library.

    The converter for the model library quantises as well.
    """
    about, scratch = read_prepared(prepared), output.parent
    precision = AS_IS if about.precision == AS_IS else precision
    check_fp16(precision, chip)
    output.mkdir()
    result = output.absolute() / (_DLC if route == "dlc" else _SOURCE)
    flags: list[str | Path] = ["--input_network", prepared.absolute() / about.model.file]
    flags += ["--output_path", result, *(["--float_bitwidth", "16"] if precision == "fp16" else [])]
    if route == "dlc":
        command = ["qairt-converter", *flags]
    else:
        flags += _make_calibration_flags(inputs, precision, per_channel, scratch)
        if precision == AS_IS:
            flags.append("--float_fallback")  # take the model's own encodings, with no samples
        command = ["qnn-onnx-converter", *flags, "--preserve_io", "layout"]
    try:
        programs.run(sdk, python, command, scratch, result)
    except BuildError as error:
        from npu_assets.boards.onnx import storage, versions  # slow to import

        opset = versions.find_opset(storage.open_model(prepared / about.model.file))
        if opset <= _NEWEST_OPSET:
            raise
        raise BuildError(
            f"The model has opset {opset}, and an SDK's converter may stop at {_NEWEST_OPSET}."
            f" Try exporting it with that. {error}"
        ) from error


def quantize(
    *,
    sdk: Path,
    python: Path | None,
    converted: Path,
    inputs: Path,
    precision: str,
    per_channel: bool,
    output: Path,
) -> None:
    """Quantise the DLC file on the raw samples, or pass it on if there are none."""
    output.mkdir()
    source, result = converted.absolute() / _DLC, output.absolute() / _DLC
    if flags := _make_calibration_flags(inputs, precision, per_channel, output.parent):
        command: list[str | Path] = ["qairt-quantizer", "--input_dlc", source]
        programs.run(sdk, python, [*command, "--output_dlc", result, *flags], output.parent, result)
    else:
        files.link(source, result)


def build_model_library(*, sdk: Path, python: Path | None, converted: Path, output: Path) -> None:
    """Compile the converter's C++ source and weights into a model library for this host."""
    output.mkdir()
    source, target = converted.absolute(), output.absolute()
    command: list[str | Path] = ["qnn-model-lib-generator", "-c", source / _SOURCE]
    if (source / _WEIGHTS).exists():  # a model without weights has none
        command += ["-b", source / _WEIGHTS]
    command += ["-t", HOST, "-o", target]
    programs.run(sdk, python, command, output.parent, target / _LIBRARY)


def make_htp_settings(chip: Chip) -> dict[str, object]:
    """Return the HTP backend's settings for the chip."""
    return {
        "graphs": [{"graph_names": [_GRAPH], "O": 3, "vtcm_mb": chip.vtcm_mb}],
        "devices": [{"soc_model": chip.soc_model, "dsp_arch": f"v{chip.hexagon}"}],
    }


def generate_context(
    *, sdk: Path, python: Path | None, model: Path, chip: Chip, output: Path
) -> None:
    """Generate the context binary from a DLC file or a model library.

    The backend-extension file and the HTP settings that it names stay beside the binary.
    """
    output.mkdir()
    model, target = model.absolute(), output.absolute()
    files.write_json(target / "htp.json", make_htp_settings(chip))
    extension = {
        "shared_library_path": str(locate_library(sdk, EXTENSIONS)),
        "config_file_path": "htp.json",
    }
    files.write_json(target / "extensions.json", {"backend_extensions": extension})
    command: list[str | Path] = [
        "qnn-context-binary-generator",
        "--backend",
        locate_library(sdk, BACKEND),
    ]
    if (model / _DLC).exists():
        command += ["--model", locate_library(sdk, DLC_LOADER), "--dlc_path", model / _DLC]
    else:
        command += ["--model", model / _LIBRARY]
    command += ["--config_file", "extensions.json", "--output_dir", target]
    command += ["--binary_file", Path(BINARY).stem]
    programs.run(sdk, python, command, target, target / BINARY)
