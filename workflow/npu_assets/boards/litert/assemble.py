"""The assemble step bundles the plain and compiled LiteRT models and their binaries."""

from pathlib import Path

from npu_assets.base import files
from npu_assets.boards import packing
from npu_assets.boards.images import list_image_layouts
from npu_assets.boards.interface import Contents, Offload, read_prepared
from npu_assets.boards.litert import packages, tflite
from npu_assets.boards.litert.compile import COMPILED, OFFLOAD
from npu_assets.bundle.manifest import read_tool_versions
from npu_assets.qnn.readback import list_runtime_needs


def assemble(
    *,
    environment: Path,
    prepared: Path,
    compiled: Path,
    checkpoint: Path | None = None,
    label: packing.Label,
    output: Path,
) -> None:
    """Write the bundle, with each context binary extracted from the compiled model."""
    about, model = read_prepared(prepared), tflite.read_tflite(compiled / COMPILED)
    packing.start_bundle(output, prepared, checkpoint)
    files.link(compiled / COMPILED, output / COMPILED)
    binaries = {}
    for binary, name in model.binary_names.items():
        extracted = output.with_name(name)
        extracted.write_bytes(binary)
        binaries[name] = packing.add_binary(output, extracted, label.chip)
        build_id = binaries[name].build_id
    graphs = []
    for dispatch in model.dispatches:
        name = model.binary_names[dispatch.binary]
        graphs.append(packing.describe_graph(name, binaries[name], dispatch.graph))
    offload = Offload.model_validate(files.read_json(compiled / OFFLOAD))
    inputs = about.model.inputs
    packing.finish_bundle(
        output,
        label,
        Contents(portable=about.model, compiled=model.interface, offload=offload),
        graphs,
        kind="litert",
        settings={"precision": about.precision},
        build_id=build_id,
        tools=read_tool_versions(["onnxruntime-qnn"]) | packages.read_versions(environment),
        runtime=list_runtime_needs(build_id),
        templates=[
            Path(__file__).with_suffix(f".{name}.j2") for name in ("example.py", "gstreamer.sh")
        ],
        values={"takes_images": len(inputs) == 1 and bool(list_image_layouts(inputs[0].shape))},
    )
