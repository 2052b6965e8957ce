"""What can be told of an entry in seconds. `doctor` asks, and so does a build before it downloads.

Each check is the start of the step that would find the fault, so both word it alike.
"""

import tempfile
from functools import partial
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.base.isolation import isolated
from npu_assets.config.model_files import ADAPTER_CONFIG
from npu_assets.flow.pins import UNRESOLVED
from npu_assets.flow.recipes.boards import BoardRecipe
from npu_assets.flow.recipes.common import Recipe
from npu_assets.flow.recipes.local import LocalRecipe


def _check_tokenizer(recipe: Recipe, checkpoint: Path, scratch: Path) -> None:
    from npu_assets.runtimes.genai.tokenizer_files import adapt_for_genai
    from npu_assets.text import calibration_tokens, tokenizer_files
    from npu_assets.text.tokenizer import Tokenizer
    from npu_assets.validate import tasks
    from npu_assets.validate.twin_level import evaluation_pieces

    tokenizer_files.write(checkpoint=checkpoint, output=(folder := scratch / "tokenizer"))
    adapt_for_genai(tokenizer=folder, source=recipe.source, output=scratch / "bundle_tokenizer")
    if recipe.tasks:
        given = {"tasks": recipe.tasks.path, "context_length": recipe.context_length}
        tasks.pose(**given, tokenizer=folder, output=scratch / "tasks.json")
    if isinstance(recipe, LocalRecipe):
        calibration_tokens.write_tokens(
            tokenizer=folder,
            text=recipe.calibration.path,
            chats=recipe.chats.path,
            length=recipe.calibration_length,
            total=recipe.calibration_tokens,
            output=scratch / "tokens.json",
        )
        if "twin" not in recipe.skipped:
            evaluation_pieces(Tokenizer(folder), recipe.evaluation.path)


def _check_shape(recipe: Recipe, folder: Path, *, weights: bool) -> None:
    from npu_assets.graphs.split import check_binary_count, plan_parts
    from npu_assets.models.architecture import read_decoder
    from npu_assets.models.weights import Weights

    if isinstance(recipe, LocalRecipe):
        decoder = Weights(folder).decoder if weights else read_decoder(folder)
        shape = recipe.context_length, recipe.prompt_window, recipe.layers_per_part
        groups = plan_parts(decoder, recipe.precision, *shape, recipe.bits)
        check_binary_count(decoder, groups, len(recipe.contexts), shared=recipe.shared)


def _adapted(recipe: Recipe, checkpoint: Path, scratch: Path) -> Path:
    from npu_assets.fetch import huggingface
    from npu_assets.models.adapted import adapt

    adapter = recipe.lora and recipe.lora.path
    if remote := recipe.hub_lora:
        asked = remote.revision if remote.commit == UNRESOLVED else remote.commit
        commit = huggingface.resolve_commit(remote.repository, asked, ADAPTER_CONFIG)
        adapter = scratch / "adapter"
        huggingface.fetch(repository=remote.repository, commit=commit, adapter=True, output=adapter)
    if adapter:
        adapt(checkpoint=checkpoint, adapter=adapter, output=scratch / "adapted")
    return scratch / "adapted" if adapter else checkpoint


def _check_repository(recipe: Recipe, repository: str, scratch: Path) -> None:
    from npu_assets.fetch import huggingface

    asked = recipe.revision if recipe.commit == UNRESOLVED else recipe.commit
    config = huggingface.download(repository, asked, "config.json")
    try:
        _check_shape(recipe, config.parent, weights=False)
    except BuildError as error:
        raise BuildError(str(error).replace(str(config), repository)) from error
    if recipe.weights:
        huggingface.require_weights(repository, config.parent.name)
    huggingface.fetch(repository=repository, commit=config.parent.name, output=scratch / "small")
    _check_tokenizer(recipe, _adapted(recipe, scratch / "small", scratch), scratch)


def _check_board(recipe: BoardRecipe, scratch: Path) -> None:
    from npu_assets.boards.gates import Gates
    from npu_assets.boards.interface import AS_IS, check_fp16
    from npu_assets.boards.litert import tflite
    from npu_assets.boards.onnx import model_file
    from npu_assets.boards.onnx.source import Source
    from npu_assets.boards.samples import Calibrating, Samples

    if not recipe.folder:
        return  # the model is itself the download
    path = recipe.folder.path / recipe.file
    if recipe.source == "onnx":
        given = recipe.onnx_source["samples"]
        named = Source(**recipe.onnx_source | {"samples": given and given.path})
        opened = named.opened(recipe.folder.path, scratch)[0]
        inputs, outputs = opened.interface.inputs, opened.interface.outputs
        as_is = model_file.is_quantized(opened.model)
    else:
        source = tflite.read_source(path)
        inputs, as_is = (*source.signature_inputs,), source.is_quantized
        outputs = source.interface.outputs
    Gates.model_validate(recipe.gates).check_names(outputs)
    precision = AS_IS if as_is else recipe.precision
    check_fp16(precision, recipe.chip)
    if precision not in (AS_IS, "fp16") and not recipe.ranges:
        samples = recipe.calibration.path if recipe.calibration else None
        next(Calibrating(samples, recipe.preprocessing).samples(inputs, precision))
    if data := recipe.evaluating.get("data"):
        Samples(data.path, inputs, recipe.preprocessing)


def _check(recipe: Recipe) -> None:
    if recipe.tasks:
        from npu_assets.text.tasks import read_tasks

        read_tasks(recipe.tasks.path)
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(recipe, BoardRecipe):
            _check_board(recipe, Path(scratch))
        elif recipe.repository:
            _check_repository(recipe, recipe.repository, Path(scratch))
        elif recipe.checkpoint:  # or else its files come with the binaries
            folder = _adapted(recipe, recipe.checkpoint.path, Path(scratch))
            _check_shape(recipe, folder, weights=True)
            _check_tokenizer(recipe, folder, Path(scratch))


def check_quickly(recipe: Recipe) -> None:
    """Raise the first fault that a step would stop at."""
    isolated(partial(_check, recipe), f"Checking the inputs of {recipe.name}", quiet=True)
