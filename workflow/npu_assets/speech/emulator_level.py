"""The emulator level runs a Whisper's bundle in GenAI, or its first parts if it is too large."""

import platform
from pathlib import Path

from npu_assets.base import progress
from npu_assets.bundle.results import skip, write_checks
from npu_assets.devices import chain_replay
from npu_assets.devices.check_scripts import run_on_emulator
from npu_assets.qnn.emulator import one_cpu
from npu_assets.runtimes.chains import CompiledChain
from npu_assets.speech import tensor_names as names
from npu_assets.speech.whisper import ENCODER_ROWS
from npu_runner.scripts import check_speech


def check(
    *, bundle: Path, recorded: Path, replay: Path, max_kl: float, minutes: float, output: Path
) -> None:
    """Hold the shipped binaries to the twin. The encoder may take up to `minutes`."""
    if platform.machine() != "x86_64":
        write_checks(output, [skip("emulator", "emulator", "The emulator needs an x86-64 host.")])
        return
    encoder, decoder = (CompiledChain.read(bundle, n) for n in (names.ENCODER, names.DECODER))
    seconds = chain_replay.estimate_part_seconds(bundle, encoder, ENCODER_ROWS)
    parts = chain_replay.choose_first_parts(seconds, minutes)
    if len(parts) < len(seconds):
        parts += decoder.graphs
        checks = chain_replay.emulate_first_layers(bundle, replay, parts, seconds, output.parent)
    else:
        progress.send(doing="emulating", left=sum(seconds.values()))
        with one_cpu():
            checks = run_on_emulator(
                check_speech, bundle, recorded, {"max_kl": max_kl}, output.parent
            )
    write_checks(output, checks)
