"""These structure checks cover the files with which GenAI runs a bundle."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.bundle.manifest import Manifest
from npu_assets.bundle.results import Check, judge, skip
from npu_assets.llm.decoder_network import DecoderNetwork
from npu_assets.qnn.binary_checks import (
    LEVEL,
    find_wrapper_faults,
)
from npu_assets.qnn.readback import Binaries
from npu_assets.runtimes.genai.genai_config import CONFIG
from npu_assets.runtimes.genai.text_fidelity import check_fidelity
from npu_assets.runtimes.genai.tokenizer import GenaiTokenizer
from npu_assets.text.chat_template import Conversation, find_text_around_turns


def _find_pipeline_faults(
    bundle: Path, pipeline: dict[str, Any], network: DecoderNetwork, binaries: Binaries
) -> Iterator[str]:
    for stage in pipeline.values():
        name = stage["filename"]
        if Path(name).name != name or not (bundle / name).is_file():
            yield f"{CONFIG} refers to '{name}', which is not the bare name of a file here."
        elif faults := list(find_wrapper_faults(bundle / name, binaries)):
            yield from faults
        elif stage.get("run_on_prompt", True) or stage.get("run_on_token_gen", True):
            graph = onnx.load(bundle / name, load_external_data=False).graph
            for side, values in (("inputs", graph.input), ("outputs", graph.output)):
                if set(stage[side]) != {value.name for value in values}:
                    yield f"{CONFIG} does not list the {side} of {name}."
    wanted = [stage.wrapper for stage in network.stages]
    if [stage["filename"] for stage in pipeline.values() if stage["filename"] in wanted] != wanted:
        yield f"{CONFIG} does not run every graph in the order of their tensors."
    yield from _find_early_stages(pipeline)


def _find_early_stages(pipeline: dict[str, Any]) -> Iterator[str]:
    links = {name for stage in pipeline.values() for name in stage["outputs"]}
    for phase in ("run_on_prompt", "run_on_token_gen"):
        made: set[str] = set()
        for name, stage in pipeline.items():
            if not stage.get(phase, True):
                continue
            if unmade := sorted(links.intersection(stage["inputs"]) - made):
                yield f"{CONFIG} is out of order: {name} runs before {unmade[0]} is made."
                return
            made.update(stage["outputs"])


def _check_chat_template(tokenizer: GenaiTokenizer, eos: list[int]) -> Check:
    if not tokenizer.template:
        return skip("chat_template", LEVEL, "The checkpoint has no chat template.")
    try:
        around = find_text_around_turns(
            lambda turns: tokenizer.apply(tokenizer.template, Conversation("", turns)), 3
        )
    except BuildError as error:
        return judge("chat_template", LEVEL, [str(error)], "")
    faults = []
    if not around:
        faults.append("The chat template drops messages.")
    elif not set(eos) & set(tokenizer.encode_in_genai(around[2])):
        faults.append(
            f"A reply ends in none of the EOS ids {eos}, so it would not stop. Add the token that"
            " ends a turn to eos_token_id in the checkpoint's generation_config.json."
        )
    return judge("chat_template", LEVEL, faults, "GenAI renders it, and a turn ends in an EOS.")


def check_genai_structure(
    bundle: Path, manifest: Manifest, network: DecoderNetwork, binaries: Binaries
) -> Iterator[Check]:
    """Check GenAI's pipeline and wrappers, and its reading of the template and tokenizer."""
    try:
        model = files.read_json(bundle / CONFIG)["model"]
        pipeline, eos = model["decoder"]["pipeline"][0], model["eos_token_id"]
        is_first_format = model["decoder"]["sliding_window"].get("slide_inputs", True)
        faults = list(_find_pipeline_faults(bundle, pipeline, network, binaries))
    except (LookupError, TypeError, AttributeError) as error:
        raise BuildError(f"{CONFIG} is damaged ({error!r}).") from error
    success = f"All {len(pipeline)} stages load, and refer to their files by bare names."
    yield judge("wrappers", LEVEL, faults, success, metrics={"pipeline": list(pipeline)})
    tokenizer = GenaiTokenizer(bundle, dated=True)
    yield _check_chat_template(tokenizer, eos)
    yield from check_fidelity(tokenizer, strict=not is_first_format)  # those passed without them
