"""Export Whisper's encoder with samples for it, or transcribe a sentence through its bundle.

It needs espeak-ng, and an environment of its own. docs/guides/board.md has the commands.
"""

import argparse
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import torch
from scipy import signal
from scipy.io import wavfile
from transformers import WhisperForConditionalGeneration, WhisperProcessor
from transformers.modeling_outputs import BaseModelOutput

CHECKPOINT, RATE = "openai/whisper-tiny", 16000
VOICES = ("en-us", "en-gb", "en-us+f3", "en-gb+m2")
SENTENCE = "Please open the window, because it is very warm in this room."

processor = WhisperProcessor.from_pretrained(CHECKPOINT)
model = WhisperForConditionalGeneration.from_pretrained(CHECKPOINT, attn_implementation="eager")


def features_of(text: str, voice: str = "en-us+f3") -> torch.Tensor:
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        command = ["espeak-ng", "-v", voice, "-s", "140", "-w", file.name, "--stdin"]
        subprocess.run(command, input=text.encode(), check=True)
        rate, sound = wavfile.read(file.name)
    sound = signal.resample_poly(sound / 32768, RATE, rate)
    return processor(sound, sampling_rate=RATE, return_tensors="pt").input_features


def export(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    lines = Path(__file__).with_name("sentences.txt").read_text("utf-8").splitlines()[:12]
    samples = [features_of(line, VOICES[n % len(VOICES)]) for n, line in enumerate(lines)]
    np.savez_compressed(folder / "speech.npz", features=torch.cat(samples).numpy())
    torch.onnx.export(
        model.get_encoder(),
        (samples[0],),
        folder / "encoder.onnx",
        input_names=["features"],
        output_names=["states"],
        opset_version=17,
        dynamo=False,
    )


def decoded(states: torch.Tensor) -> str:
    given = BaseModelOutput(last_hidden_state=states)
    tokens = model.generate(encoder_outputs=given, language="en", task="transcribe")
    return processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()


def transcribe(bundle: Path, sentence: str) -> bool:
    features = features_of(sentence)
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, features=features.numpy())
        sys.argv = [str(bundle / "example.py"), file.name]
        [states] = runpy.run_path(sys.argv[0])["outputs"]
    wanted = decoded(model.get_encoder()(features).last_hidden_state)
    print("Float encoder:", wanted)
    print("NPU encoder:  ", found := decoded(torch.from_numpy(states)))
    return found == wanted


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["export", "transcribe"])
    parser.add_argument("folder", type=Path, help="where to export to, or the bundle")
    parser.add_argument("--say", default=SENTENCE, help="the sentence to transcribe")
    arguments = parser.parse_args()
    with torch.no_grad():
        if arguments.action == "export":
            export(arguments.folder)
        elif not transcribe(arguments.folder, arguments.say):
            sys.exit("The transcripts differ.")
