"""Write the built-in recordings, which espeak-ng speaks. Run it with tests/ on PYTHONPATH.

Those for calibration are ADPCM, which every host decodes to the same samples.
"""

import numpy as np
from scipy.signal import fftconvolve, lfilter

from npu_assets.base.resources import PACKAGE
from support.speech import speak, write_sound

# Name -> voice, text, peak level, level of noise against that peak, seconds of echo.
CALIBRATION = {
    "long": (
        "en-us+m3",
        "Good morning, everyone. Before we start, please check that your phones are switched off."
        " Last quarter we shipped 4,200 units, which is 15 percent more than in March. Why did that"
        " happen? Mostly because the new warehouse opened early, and because Julia's team fixed the"
        " packing line. Next week we will visit two suppliers, and on Friday I will send you the"
        " whole schedule. Thank you!",
        *(0.9, 0.004, 0.15),
    ),
    "quiet": ("en-gb+f2", "Could you turn the heating down a little? It's very warm.", 0.03, 0, 0),
    "noisy": (
        "en-gb-x-rp+f4",
        "The next train leaves from platform nine at half past six.",
        1,
        0.05,
        0.4,
    ),
    "short": ("en-us+klatt", "Yes, okay.", 0.4, 0, 0),
    "french": (
        "fr+f3",
        "Nous avons marché le long de la rivière jusqu'au vieux pont.",
        0.5,
        0.01,
        0.25,
    ),
    "russian": ("ru+m7", "Завтра утром будет холодно, возьми тёплую куртку.", 0.7, 0.002, 0),
    "mandarin": ("cmn+f1", "今天天气很好。我们去公园散步吧。", 0.25, 0.015, 0.1),
}
EVALUATION = {
    "library": ("en-us", "The library closes at eight, so please bring the books back today."),
    "weather": ("en-us+f3", "It will rain in the morning, and the afternoon will be cold and dry."),
    "kitchen": ("en-gb+m2", "Put the water on the table and open the kitchen window."),
    "spanish": ("es", "Mi hermana trabaja en un hospital cerca de la estación."),
}


def degrade(samples, peak, noise, echo, generator):
    if echo:
        tail = generator.standard_normal(int(echo * 16000)) * np.geomspace(
            0.04, 1e-4, int(echo * 16000)
        )
        samples = fftconvolve(samples, np.r_[1, tail])
    hum = lfilter([0.3], [1, -0.9], generator.standard_normal(len(samples)))
    mixed = samples / np.abs(samples).max() + noise * hum
    return (mixed * peak / np.abs(mixed).max()).astype(np.float32)


if __name__ == "__main__":
    folder, generator = PACKAGE / "media/sounds", np.random.default_rng(0)
    for name in ("calibration", "evaluation"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for name, (voice, text, *damage) in CALIBRATION.items():
        samples = degrade(speak(text, voice, 170), *damage, generator)
        write_sound(folder / f"calibration/{name}.wav", samples, "adpcm_ima_wav")
    for name, (voice, text) in EVALUATION.items():
        write_sound(
            folder / f"evaluation/{name}.ogg", speak(text, voice), "libopus", bit_rate=32000
        )
        (folder / f"evaluation/{name}.txt").write_text(f"{text}\n", "utf-8")
