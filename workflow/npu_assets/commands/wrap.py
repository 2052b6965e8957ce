"""Wrap each graph of a context binary in an ONNX model, like gen_qnn_ctx_onnx_model.py."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of gen_qnn_ctx_onnx_model.py, and an output folder."""
    parser.add_argument("-b", "--qnn_bin", type=Path, required=True, help="the context binary")
    parser.add_argument(
        "-q", "--qnn_json", type=Path, required=True, help="its JSON, or a converter's *_net.json"
    )
    parser.add_argument(
        "--disable_embed_mode",
        action="store_true",
        help="refer to the binary by file name instead of embedding it",
    )
    parser.add_argument(
        "--quantized_IO", action="store_true", help="keep quantised inputs and outputs as they are"
    )
    parser.add_argument("--output-dir", type=Path, help="by default, the working directory")


def run(args: argparse.Namespace) -> int:
    """Write the wrappers, and print the path of each."""
    from npu_assets.qnn.wrap import write_plain_wrappers

    for path in write_plain_wrappers(
        args.qnn_bin,
        args.qnn_json,
        args.output_dir,
        embed=not args.disable_embed_mode,
        quantized_io=args.quantized_IO,
    ):
        print(path)
    return 0
