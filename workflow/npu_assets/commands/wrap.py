"""Wrap each graph of a context binary in an ONNX model, like gen_qnn_ctx_onnx_model.py.

Each model has one `EPContext` node, and its path is printed. The utility's JSON gives
`<graph>_qnn_ctx.onnx` with `--quantized_IO`, and otherwise `<graph>_qnn_ctx_fp32_io.onnx`. A
converter's `X_net.json` gives `X_net_qnn_ctx.onnx`.

It differs from that script of ONNX Runtime 1.32.0 only where the script fails:

- It orders several inputs or outputs by tensor id.
- It writes IR version 10 and opset 21, whatever `onnx` package is installed.
- It gives signed fixed-point tensors the type `int8`, `int16` or `int32`.
- It stores the binary's file name in place of an absolute path or `..`, which the provider refuses.
- It reads the flat layout of `--unified_qairt_format`, and names the fault in JSON of an unknown
  kind.
"""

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
        help="refer to the binary instead of embedding it, which is needed from 2 GiB",
    )
    parser.add_argument(
        "--quantized_IO",
        action="store_true",
        help="keep quantised inputs and outputs; without it, each tensor x becomes the float x_dq",
    )
    parser.add_argument(
        "--output-dir",
        type=Path,
        help="where to write; by default the working directory, or beside a converter's JSON",
    )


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
