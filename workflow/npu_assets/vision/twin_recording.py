"""These steps record the twin on one picture, and hold the emulated tower to it."""

import platform
from functools import partial
from pathlib import Path

import numpy as np

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.isolation import isolated
from npu_assets.bundle.results import WHOLE_MODEL, Check, judge, skip, write_checks
from npu_assets.devices import chain_replay
from npu_assets.devices.cases import write_recording
from npu_assets.models.image_rows import CASES, ImageRows
from npu_assets.models.reference import compute_float_logits
from npu_assets.qnn.tensor_names import TOWER_CHAIN
from npu_assets.runtimes.chains import CompiledChain, TracedWrapper, list_tensors
from npu_assets.runtimes.genai.loading import load_model
from npu_assets.vision import tensor_names as names
from npu_assets.vision.tower_session import TowerSession
from npu_assets.vision.twin_level import load_tiles
from npu_runner.scoring.logits import RECORDED_IMAGES
from npu_runner.sessions.genai import Images

_GENERATED = 2


def _choose_case(in_float: Path) -> int:
    """Return the shortest chat with a picture, since the emulator is slow."""
    cases = files.read_json(in_float / CASES)["cases"]
    return min(range(len(cases)), key=lambda n: (not cases[n]["tiles"], len(cases[n]["tokens"])))


def record(*, twin: Path, in_float: Path, checkpoint: Path, output: Path) -> None:
    """Record a chat as the step `record` does, and with it the rows of the twin's tower."""
    number, model = _choose_case(in_float), load_model(twin)
    prompt = files.read_json(in_float / CASES)["cases"][number]["tokens"]
    images = ImageRows.load(in_float / f"{number}.npz")
    rows, session = TowerSession(twin).run(load_tiles(in_float, number)), model.start()
    session.set_images(Images(images.places, rows, images.rope_positions))
    logits = list(session.score(prompt))
    for _ in range(min(_GENERATED, model.capacity - len(prompt) - 1)):
        likeliest = np.argsort(-logits[-1], kind="stable")
        session.force(next(int(token) for token in likeliest if token not in model.eos))
        logits.append(session.logits())
    output.mkdir()
    expected = {
        "prompt": prompt,
        "generated": session.tokens[len(prompt) :],
        "first_judged": int(images.places[-1]) + 1,
    }
    files.write_json(output / "expected.json", expected)
    np.savez(
        output / RECORDED_IMAGES,
        places=images.places,
        rows=rows,
        rope_positions=images.rope_positions,
    )
    np.save(output / "logits.npy", np.stack(logits))
    [ideal] = compute_float_logits(
        checkpoint, [session.tokens], [range(len(logits))], model.capacity, images=[images]
    )
    np.save(output / "float_logits.npy", ideal)


def record_replay(
    *, binaries: Path, twin: Path, in_float: Path, min_sqnr_db: float, output: Path
) -> None:
    """Record what each of the tower's graphs takes and gives, on the first picture."""
    chain = CompiledChain.read(binaries, TOWER_CHAIN)
    tile = load_tiles(in_float, _choose_case(in_float))[-1]
    values = TracedWrapper(twin / f"{TOWER_CHAIN}.onnx", chain).run({names.PIXELS: tile})
    write_recording(output, chain_replay.list_chain_cases(chain, values), min_sqnr_db, by_row=True)


def _load_tower(bundle: Path) -> None:
    TowerSession(bundle)


def _check_loading(bundle: Path) -> Check:
    """A replay runs each binary by itself, whereas an application loads the wrapper of them all."""
    faults = []
    try:
        isolated(partial(_load_tower, bundle), "Loading the tower")
    except BuildError as error:
        faults.append(str(error))
    return judge("tower_loads", "emulator", faults, f"{TOWER_CHAIN}.onnx loads on the emulator.")


def emulate_tower(*, bundle: Path, replay: Path, minutes: float, output: Path) -> None:
    """Run the tower's parts on the emulator, from the first on, for up to about `minutes`."""
    if platform.machine() != "x86_64":
        write_checks(
            output, [skip("tower_replay", "emulator", "The emulator needs an x86-64 host.")]
        )
        return
    if (loading := _check_loading(bundle)).status == "failed":
        write_checks(output, [loading])
        return
    chain = CompiledChain.read(bundle, TOWER_CHAIN)
    rows = list_tensors(chain)[names.PATCHES].shape[1]
    seconds = chain_replay.estimate_part_seconds(bundle, chain, rows)
    parts = chain_replay.choose_first_parts(seconds, minutes)
    if len(parts) == len(seconds):
        checks = chain_replay.emulate_parts(bundle, replay, parts, output.parent)
    else:
        checks = chain_replay.emulate_first_layers(bundle, replay, parts, seconds, output.parent)
    for check in (check for check in checks if check.name != WHOLE_MODEL):
        check.name = f"tower_{check.name}"
    write_checks(output, [loading, *checks])
