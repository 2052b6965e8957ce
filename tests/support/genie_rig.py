"""A toy's graphs, compiled and scored on the emulator, without the workflow."""

from functools import partial

from npu_assets.base import files
from npu_assets.base.isolation import isolated
from npu_assets.config.chips import find_chip
from npu_assets.config.runtime import Runtime
from npu_assets.graphs.binaries import binaries, count_parts
from npu_assets.graphs.compile import compile_part
from npu_assets.graphs.writer import write_graphs
from npu_assets.llm.consistency import write_layout
from npu_assets.qnn.inspect import inspect_all
from npu_assets.runtimes.genai import genai_config
from npu_assets.runtimes.genai.stages import write_stages
from npu_assets.runtimes.genai.wrappers import write_wrappers
from npu_assets.runtimes.genie.genie_config import write_config
from npu_assets.text import token_ids
from npu_runner.sessions import genie
from support.llm_rig import build_graphs, random_tokens
from support.projects import REPOSITORY
from support.tokenizers import write_bundle_tokenizer

CONTEXTS, WINDOW, CHIP = [32, 96], 8, find_chip("8-elite")


def build_for_genie(checkpoint, folder, contexts=CONTEXTS, window=WINDOW, **options):
    """Return a folder that Genie can run."""
    options = {"sequences": random_tokens(16, 64)} | options
    graphs = [build_graphs(checkpoint, folder, context=contexts[-1], window=window, **options)]
    shape = {"split": folder / "split.json", "prompt_window": window}
    for context in reversed(contexts[:-1]):
        graphs.insert(0, folder / f"graphs_{context}")
        write_graphs(
            **shape, quantized=folder / "quantized", context_length=context, output=graphs[0]
        )
    (compiled := folder / "compiled").mkdir()
    for part in binaries(count_parts(shape["split"]), window, contexts, shared=False):
        each = {"graphs": graphs, "contexts": contexts}
        compile_part(**shape, **each, part=part, chip=CHIP, output=compiled / part)
        (compiled / part / f"{part}.bin").rename(compiled / f"{part}.bin")
    inspect_all(binaries=compiled, utility=None, output=folder / "metadata")
    found = {"metadata": folder / "metadata", "checkpoint": checkpoint}
    write_layout(**found, context_length=None, output=folder / "layout")
    write_bundle_tokenizer(checkpoint=checkpoint, output=folder / "tokenizer")
    made = {"layout": folder / "layout", "tokenizer": folder / "tokenizer", "required": True}
    write_config(**found, **made, chip=CHIP, runtime=Runtime(), output=folder / "genie")
    for path in (*compiled.glob("*.bin"), folder / "tokenizer/tokenizer.json"):
        files.link(path, folder / "genie" / path.name)
    return folder / "genie"


def add_genai(checkpoint, folder):
    """Return a folder in which GenAI runs the binaries that `build_for_genie` compiled."""
    layout, tokenizer, bundle = folder / "layout", folder / "tokenizer", folder / "genai"
    write_stages(layout=layout, checkpoint=checkpoint, output=bundle)
    write_wrappers(layout=layout, output=folder / "wrappers")
    made = {"layout": layout, "tokenizer": tokenizer, "stages": bundle}
    genai_config.write_config(**made, runtime=Runtime(), output=bundle / genai_config.CONFIG)
    others = [*folder.glob("wrappers/*"), *folder.glob("metadata/*"), *folder.glob("genie/*.bin")]
    for path in (*others, *(tokenizer / name for name in token_ids.FILES)):
        files.link(path, bundle / path.name)
    return bundle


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
