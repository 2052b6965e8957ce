"""A toy's graphs for two contexts, compiled and scored through Genie, without the workflow."""

from functools import partial

from npu_assets.base.isolation import isolated
from npu_assets.config.chips import find_chip
from npu_assets.config.runtime import Runtime
from npu_assets.graphs.binaries import binaries
from npu_assets.graphs.compile import compile_part
from npu_assets.graphs.writer import write_graphs
from npu_assets.llm.consistency import write_layout
from npu_assets.qnn.inspect import inspect_all
from npu_assets.runtimes.genie.genie_config import write_config
from npu_runner.sessions import genie
from support.llm_rig import build_graphs, random_tokens
from support.projects import REPOSITORY
from support.tokenizers import write_bundle_tokenizer

CONTEXTS, WINDOW, CHIP = [32, 96], 8, find_chip("8-elite")


def build_for_genie(checkpoint, folder):
    """Return a folder that Genie can run."""
    graphs = build_graphs(
        checkpoint, folder, context=96, window=WINDOW, sequences=random_tokens(16, 64)
    )
    shape = {"split": folder / "split.json", "prompt_window": WINDOW}
    short = {"quantized": folder / "quantized", "context_length": 32, "longest": 96}
    write_graphs(**shape, **short, output=folder / "short")
    (compiled := folder / "compiled").mkdir()
    for part in binaries(3, WINDOW, CONTEXTS, shared=False):
        each = {"graphs": [folder / "short", graphs], "contexts": CONTEXTS}
        compile_part(**shape, **each, part=part, chip=CHIP, output=compiled / part)
        (compiled / part / f"{part}.bin").rename(compiled / f"{part}.bin")
    inspect_all(binaries=compiled, utility=None, output=folder / "metadata")
    found = {"metadata": folder / "metadata", "checkpoint": checkpoint}
    write_layout(**found, context_length=None, output=folder / "layout")
    write_bundle_tokenizer(checkpoint=checkpoint, output=folder / "tokenizer")
    made = {"layout": folder / "layout", "tokenizer": folder / "tokenizer", "required": True}
    write_config(**found, **made, chip=CHIP, runtime=Runtime(), output=folder / "genie")
    for path in (*compiled.glob("*.bin"), folder / "tokenizer/tokenizer.json"):
        path.rename(folder / "genie" / path.name)
    return folder / "genie"


def _scores(bundle, turns):
    session = genie.GenieSession(bundle, genie.read_config(bundle, emulator=True), forcing=True)
    rows = []
    for prompt, reply in turns:
        session.append(prompt, rewind=bool(rows))
        rows.append(session.force_reply(reply))
    return rows


def scores(bundle, *turns):
    """The logits of each (prompt, forced tokens). All but the first rewind."""
    env = {"PYTHONPATH": str(REPOSITORY / "tests")}
    return isolated(partial(_scores, bundle, turns), "Genie", env=env)
