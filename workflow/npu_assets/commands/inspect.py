"""Describe a context binary as JSON, like Qualcomm's qnn-context-binary-utility but with no SDK.

The JSON holds the graphs, tensors, encodings, SDK build, chip and compile options. It leaves out
the platform information, context tensors and updateable tensors. Inputs and outputs with per-axis
or block encodings are refused.

The reader is the `libQnnSystem.so` of the onnxruntime-qnn wheel. It runs in a child process, so a
damaged file gives a message even where the library crashes. The weights are not read, so damage to
them goes unseen.

An SDK's own utility needs LLVM's C++ library, which is `libc++1` on Debian and Ubuntu. Its
`startOpIndex` and `endOpIndex` are dropped, because they can hold junk that differs between builds.
"""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of Qualcomm's utility, with underscores or hyphens."""
    parser.add_argument(
        "--context_binary", "--context-binary", type=Path, required=True, help="the binary to read"
    )
    parser.add_argument(
        "--json_file", "--json-file", type=Path, required=True, help="the file to write"
    )
    parser.add_argument(
        "--qnn_sdk_root", "--qnn-sdk-root", type=Path, help="use this QAIRT SDK's own utility"
    )


def run(args: argparse.Namespace) -> int:
    """Write the binary's metadata, with the built-in reader unless an SDK is named."""
    from npu_assets.qnn.inspect import inspect
    from npu_assets.qnn.sdk import find_utility

    utility = args.qnn_sdk_root and find_utility(args.qnn_sdk_root)
    inspect(binary=args.context_binary, utility=utility, output=args.json_file)
    return 0
