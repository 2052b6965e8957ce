"""These steps record what a Whisper's twin makes of one window, for the emulator and devices."""

from pathlib import Path

import numpy as np

from npu_assets.base import files
from npu_assets.devices.cases import write_recording
from npu_assets.devices.chain_replay import list_chain_cases
from npu_assets.runtimes.chains import CompiledChain, TracedWrapper, list_tensors
from npu_assets.speech import tensor_names as names
from npu_assets.speech import wrappers
from npu_assets.speech.evaluation import CASES, FIRST_WINDOW
from npu_assets.speech.transcriber import load_whisper
from npu_runner.checks.speech import SOUND
from npu_runner.log_mel import compute_log_mel
from npu_runner.transcription import force_transcript


def record(*, twin: Path, in_float: Path, output: Path) -> None:
    """Record the twin's logits along the float model's transcript of the first recording."""
    case, samples = files.read_json(in_float / CASES)["cases"][0], np.load(in_float / FIRST_WINDOW)
    logits = force_transcript(load_whisper(twin).start(samples), case["prompt"], case["tokens"])
    output.mkdir()
    expected = {"name": case["name"], "prompt": case["prompt"], "generated": case["tokens"]}
    files.write_json(output / "expected.json", expected)
    np.save(output / "logits.npy", logits)
    files.link(in_float / "0.npy", output / "float_logits.npy")
    files.link(in_float / FIRST_WINDOW, output / SOUND)


def record_replay(
    *, binaries: Path, twin: Path, recorded: Path, min_sqnr_db: float, output: Path
) -> None:
    """Record what each graph takes and gives: the decoder's at the prompt's last token."""
    encoder, decoder = (CompiledChain.read(binaries, n) for n in (names.ENCODER, names.DECODER))
    mel = compute_log_mel(np.load(recorded / SOUND), list_tensors(encoder)[names.MEL].shape[-1])
    values = TracedWrapper(twin / "encoder.onnx", encoder).run({wrappers.FEATURES: mel[None]})
    step, tensors = TracedWrapper(twin / "decoder.onnx", decoder), list_tensors(decoder)
    presents = {
        name: name.replace("past", "present") for name in tensors if name.startswith("past")
    }
    values |= {new: np.zeros(tensors[n].shape, tensors[n].dtype) for n, new in presents.items()}
    for position, token in enumerate(files.read_json(recorded / "expected.json")["prompt"]):
        values |= {past: values[present] for past, present in presents.items()}
        values[wrappers.TOKENS] = np.array([[token]], np.int32)
        values[wrappers.POSITION] = np.array([position], np.int32)
        values |= step.run(values)
    cases = [*list_chain_cases(encoder, values), *list_chain_cases(decoder, values)]
    write_recording(output, cases, min_sqnr_db, by_row=True)
