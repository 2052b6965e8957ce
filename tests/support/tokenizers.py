"""The two steps that make a bundle's tokenizer files."""

import tempfile
from pathlib import Path

from npu_assets.runtimes.genai.tokenizer_files import adapt_for_genai
from npu_assets.text import tokenizer_files


def write_bundle_tokenizer(*, checkpoint, output, source="binaries"):
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer_files.write(checkpoint=checkpoint, output=Path(scratch, "text"))
        adapt_for_genai(tokenizer=Path(scratch, "text"), source=source, output=output)
