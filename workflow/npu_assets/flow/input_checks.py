"""Many faults of an entry show in seconds. `doctor` looks for them, and so does a build.

Each check is the start of the step that would find the fault, so both word it alike.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from npu_assets.base.errors import BuildError
from npu_assets.base.isolation import isolated
from npu_assets.config.compilers import INSTALLED
from npu_assets.config.model_files import ADAPTER_CONFIG
from npu_assets.flow.pins import UNRESOLVED
from npu_assets.flow.plans.boards import BoardPlan, OnnxPlan
from npu_assets.flow.plans.encoders import EncoderPlan
from npu_assets.flow.plans.llm import LlmPlan
from npu_assets.flow.plans.local import LocalPlan
from npu_assets.flow.plans.origin import Remote
from npu_assets.flow.plans.speech import SpeechPlan
from npu_assets.flow.plans.vision import VisionPlan
from npu_assets.flow.settings import AnyPlan


def _check_tokenizer(plan: LlmPlan[Any], checkpoint: Path, scratch: Path) -> None:
    from npu_assets.models.architecture import read_decoder
    from npu_assets.runtimes.genai.tokenizer_files import adapt_for_genai
    from npu_assets.text import calibration_tokens, tokenizer_files
    from npu_assets.text.tokenizer import Tokenizer
    from npu_assets.validate import tasks
    from npu_assets.validate.twin_level import encode_evaluation_text

    folder = scratch / "tokenizer"
    tokenizer_files.write(checkpoint=checkpoint, output=folder)
    adapt_for_genai(tokenizer=folder, source=plan.source, output=scratch / "bundle_tokenizer")
    if plan.tasks:
        capacity = plan.context_length
        if isinstance(plan, LocalPlan):
            sizes = plan.context_length, plan.prompt_window
            capacity = read_decoder(checkpoint).count_usable_tokens(*sizes)
        tasks.pose(
            tasks=plan.tasks.path,
            context_length=capacity,
            tokenizer=folder,
            output=scratch / "tasks.json",
        )
    if isinstance(plan, LocalPlan):
        calibration_tokens.write_tokens(
            tokenizer=folder,
            text=plan.calibration.path,
            chats=plan.chats.path,
            length=plan.calibration_length,
            total=plan.entry.calibration_tokens,
            output=scratch / "tokens.json",
            picture_calibration=plan.picture_calibration.path if plan.picture_calibration else None,
        )
        if "twin" not in plan.skipped:
            encode_evaluation_text(Tokenizer(folder), plan.evaluation.path)
    if isinstance(plan, VisionPlan):
        _check_pictures(plan, checkpoint, folder)


def _check_pictures(plan: VisionPlan, checkpoint: Path, tokenizer: Path) -> None:
    from npu_assets.vision.float_answers import FloatModel
    from npu_assets.vision.input_checks import check_chats

    model = FloatModel(checkpoint, tokenizer, plan.context_length, plan.entry.image_tiles)
    given = (plan.picture_calibration, plan.picture_evaluation, plan.picture_tasks)
    check_chats(model, *(pinned.path if pinned else None for pinned in given))


def _check_genie_release(compiler: str) -> None:
    from npu_assets.runtimes.genie.sliding_window import require_orderly_release

    try:
        require_orderly_release(compiler)
    except BuildError as error:
        raise BuildError(f"{error} Change that, or take genie out of `runtimes`.") from error


def _check_shape(plan: LlmPlan[Any], folder: Path, *, weights: bool) -> None:
    from npu_assets.graphs.split import check_binary_count, plan_parts
    from npu_assets.models.architecture import read_decoder
    from npu_assets.models.weights import Weights

    if isinstance(plan, LocalPlan):
        decoder = Weights(folder).decoder if weights else read_decoder(folder)
        shape = plan.context_length, plan.prompt_window, plan.entry.layers_per_part
        groups = plan_parts(decoder, plan.precision, *shape, plan.entry.bits)
        check_binary_count(decoder, groups, len(plan.contexts), shared=plan.shared)
        if plan.needs_genie and decoder.slides_within(plan.context_length):
            _check_genie_release(plan.entry.qairt_version or INSTALLED)


def _choose_revision(remote: Remote, commit: str | None) -> str | None:
    return remote.revision if commit == UNRESOLVED else commit


def _fetch_adapter(plan: LlmPlan[Any], folder: Path) -> Path:
    from npu_assets.fetch import huggingface

    assert plan.remote
    repository, asked = plan.remote.repository, _choose_revision(plan.remote, plan.commit)
    commit = huggingface.resolve_commit(repository, asked, ADAPTER_CONFIG)
    huggingface.fetch(
        repository=repository,
        commit=commit,
        adapter=True,
        further_files=plan.remote.further_files or (),
        output=folder,
    )
    return folder


def _apply_adapter(plan: LlmPlan[Any], checkpoint: Path, scratch: Path) -> Path:
    from npu_assets.models.adapted import adapt

    adapter = plan.adapter.path if plan.adapter else None
    if plan.for_adapter:
        adapter = _fetch_adapter(plan.for_adapter, scratch / "adapter")
    if not adapter:
        return checkpoint
    adapt(
        checkpoint=checkpoint,
        adapter=adapter,
        later_adapters=[each.path if each else None for each in plan.later_adapter_folders or ()],
        later_downloads=[
            _fetch_adapter(each, scratch / f"later_{number}")
            for number, each in enumerate(plan.for_later_adapters)
        ],
        output=scratch / "adapted",
    )
    return scratch / "adapted"


def _check_repository(plan: LlmPlan[Any], remote: Remote, scratch: Path) -> None:
    from npu_assets.fetch import huggingface

    repository, asked = remote.repository, _choose_revision(remote, plan.commit)
    config = huggingface.download(repository, asked, "config.json")
    try:
        _check_shape(plan, config.parent, weights=False)
    except BuildError as error:
        raise BuildError(str(error).replace(str(config), repository)) from error
    if remote.weights:
        huggingface.require_weights(repository, config.parent.name)
    huggingface.fetch(
        repository=repository,
        commit=config.parent.name,
        further_files=remote.further_files or (),
        output=scratch / "small",
    )
    _check_tokenizer(plan, _apply_adapter(plan, scratch / "small", scratch), scratch)


def _check_llm(plan: LlmPlan[Any], scratch: Path) -> None:
    if plan.remote:
        _check_repository(plan, plan.remote, scratch)
    elif plan.checkpoint:  # or else its files come with the binaries
        folder = _apply_adapter(plan, plan.checkpoint.path, scratch)
        _check_shape(plan, folder, weights=True)
        _check_tokenizer(plan, folder, scratch)


def _check_board(plan: BoardPlan[Any], scratch: Path) -> None:
    from npu_assets.boards.gates import Gates
    from npu_assets.boards.interface import AS_IS, check_fp16
    from npu_assets.boards.litert import tflite
    from npu_assets.boards.onnx import model_file
    from npu_assets.boards.onnx.source import Source
    from npu_assets.boards.sample_split import CalibrationSettings
    from npu_assets.boards.samples import Samples

    if not plan.folder:
        return  # the model is itself the download
    path = plan.folder.path / plan.file
    if isinstance(plan, OnnxPlan):
        arguments = plan.onnx_source
        if plan.samples.any_samples:
            arguments["samples"] = plan.samples.any_samples.path
        named = Source(**arguments)
        opened = named.load(plan.folder.path, scratch)[0]
        inputs, outputs = opened.interface.inputs, opened.interface.outputs
        as_is = model_file.is_quantized(opened.model)
    else:
        source = tflite.read_source(path)
        inputs, as_is = (*source.signature_inputs,), source.is_quantized
        outputs = source.interface.outputs
    Gates.model_validate(plan.gates).check_names(outputs)
    precision = AS_IS if as_is else plan.precision
    check_fp16(precision, plan.chip)
    if precision not in (AS_IS, "fp16") and not plan.samples.ranges:
        samples = plan.samples.calibration.path if plan.samples.calibration else None
        next(CalibrationSettings(samples, plan.entry.preprocessing).read_samples(inputs, precision))
    if plan.samples.evaluation:
        Samples(plan.samples.evaluation.path, inputs, plan.entry.preprocessing)


def _fetch_small_files(plan: AnyPlan, remote: Remote, folder: Path) -> Path:
    from npu_assets.fetch import huggingface

    first = ADAPTER_CONFIG if remote.adapter else "config.json"
    asked = _choose_revision(remote, plan.commit)
    commit = huggingface.resolve_commit(remote.repository, asked, first)
    if remote.weights:
        huggingface.require_weights(remote.repository, commit)
    huggingface.fetch(
        repository=remote.repository,
        commit=commit,
        adapter=bool(remote.adapter),
        further_files=remote.further_files or (),
        output=folder,
    )
    return folder


def _check_encoder(plan: EncoderPlan, scratch: Path) -> None:
    from npu_assets.encoders.examples import read_examples
    from npu_assets.encoders.refusals import refuse_unsupported

    for samples in filter(None, (plan.calibration, plan.evaluation)):
        read_examples(samples.path, plan.task)
    adapter = plan.adapter.path if plan.adapter else None
    if plan.for_adapter and plan.for_adapter.remote:
        adapter = _fetch_small_files(plan.for_adapter, plan.for_adapter.remote, scratch / "adapter")
    if plan.remote:
        name, folder = (
            plan.remote.repository,
            _fetch_small_files(plan, plan.remote, scratch / "base"),
        )
    else:
        assert plan.checkpoint
        name, folder = str(plan.checkpoint.path), plan.checkpoint.path
    refuse_unsupported(name, folder, adapter, plan.task, plan.lengths)
    _ = plan.torch_versions  # this refuses a Python that lacks a package


def _check_speech(plan: SpeechPlan, scratch: Path) -> None:
    from npu_assets.speech.input_checks import check_checkpoint, check_recordings

    given = (plan.calibration, plan.data, plan.tasks)
    check_recordings(*(pinned.path if pinned else None for pinned in given))
    if plan.remote:
        folder = _fetch_small_files(plan, plan.remote, scratch / "base")
    else:
        assert plan.checkpoint
        folder = plan.checkpoint.path
    try:
        check_checkpoint(_apply_adapter(plan, folder, scratch))
    except BuildError as error:
        raise BuildError(str(error).replace(str(folder), plan.entry.checkpoint)) from error


def _check(plan: AnyPlan) -> None:
    if plan.tasks:
        from npu_assets.text.attachments import holds_pictures
        from npu_assets.text.tasks import read_tasks

        if holds_pictures(plan.tasks.path):
            raise BuildError(
                f"A task in {plan.tasks.path} has a picture, which this model cannot see."
                " Remove it."
            )
        read_tasks(plan.tasks.path)
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(plan, EncoderPlan):
            _check_encoder(plan, Path(scratch))
        elif isinstance(plan, SpeechPlan):
            _check_speech(plan, Path(scratch))
        elif isinstance(plan, BoardPlan):
            _check_board(plan, Path(scratch))
        elif isinstance(plan, LlmPlan):
            _check_llm(plan, Path(scratch))


def check_inputs(plan: AnyPlan) -> None:
    """Raise the first fault that a step would stop at."""
    isolated(partial(_check, plan), f"Checking the inputs of {plan.name}", quiet=True)
