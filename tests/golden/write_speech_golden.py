"""Write speech.npz: how `transformers` transcribes a chirp with the seeded toy Whispers.

Name the Python of an environment that has torch and transformers 5.27.1:

    PYTHONPATH=tests scripts/run python tests/golden/write_speech_golden.py OTHER/bin/python
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

GOLDEN = Path(__file__).with_name("speech.npz")
SECONDS, TOKENS = 3, 8
# Case -> changes to the generation config, in which None removes a key, and to config.json.
CASES = {
    "multilingual": ({}, {}),
    "tuned-for-hindi": (
        {"language": "Hindi", "task": "transcribe", "forced_decoder_ids": None},
        {},
    ),
    "translating": ({"task": "translate"}, {"num_mel_bins": 80}),
    "english-only": (
        {"is_multilingual": False, "forced_decoder_ids": [[1, 391]]}
        | dict.fromkeys(("lang_to_id", "task_to_id")),
        {"decoder_layers": 1, "encoder_attention_heads": 4},
    ),
}


def write_case(folder, case):
    from support.speech import GENERATION, write_whisper

    changes, config = CASES[case]
    generation = {key: value for key, value in (GENERATION | changes).items() if value is not None}
    return write_whisper(folder, generation, **config)


def run_transformers(root):
    import torch
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    results = {}
    for case in CASES:
        model = WhisperForConditionalGeneration.from_pretrained(root / case, dtype=torch.float32)
        extract = WhisperFeatureExtractor(feature_size=model.config.num_mel_bins)
        features = extract(np.load(root / "sound.npy"), sampling_rate=16000, return_tensors="pt")
        found = model.generate(
            **features, max_new_tokens=TOKENS, return_dict_in_generate=True, output_scores=True
        )
        results[f"{case}-tokens"] = found.sequences[0].numpy()
        results[f"{case}-logits"] = torch.cat(found.scores).numpy()[[0, 1, -1]]
    np.savez_compressed(GOLDEN, **results)


if __name__ == "__main__":
    if sys.argv[1] == "--toys":
        run_transformers(Path(sys.argv[2]))
    else:
        from support.speech import make_chirp

        with tempfile.TemporaryDirectory() as scratch:
            np.save(Path(scratch, "sound.npy"), make_chirp(SECONDS))
            for name in CASES:
                write_case(Path(scratch, name), name)
            subprocess.run([sys.argv[1], __file__, "--toys", scratch], check=True)
