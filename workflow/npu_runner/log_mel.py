"""Whisper hears 30 seconds at a time, as a log-mel spectrogram."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

FFT_SIZE, HOP = 400, 160
FRAMES = 3000

_NYQUIST_HZ = 8000
_DYNAMIC_RANGE = 8  # in powers of ten
# Slaney's mel scale is linear up to 1 kHz, and logarithmic above.
_KNEE_HZ, _KNEE_MEL, _MELS_A_LOG = 1000, 15, 27 / np.log(6.4)


@cache
def make_mel_filters(mels: int) -> NDArray[np.float32]:
    """Return triangular filters of equal area, as [mels, frequencies]."""
    highest = _KNEE_MEL + np.log(_NYQUIST_HZ / _KNEE_HZ) * _MELS_A_LOG
    scale = np.linspace(0, highest, mels + 2)
    logarithmic = _KNEE_HZ * np.exp((scale - _KNEE_MEL) / _MELS_A_LOG)
    corners = np.where(scale < _KNEE_MEL, scale * _KNEE_HZ / _KNEE_MEL, logarithmic)[:, None]
    low, centre, high = corners[:-2], corners[1:-1], corners[2:]
    hertz = np.linspace(0, _NYQUIST_HZ, FFT_SIZE // 2 + 1)
    triangles = np.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre))
    return np.asarray(np.maximum(triangles, 0) * 2 / (high - low), np.float32)


def compute_log_mel(samples: NDArray[np.float32], mels: int) -> NDArray[np.float32]:
    """Return [mels, frames] for up to 30 seconds of sound at 16 kHz, padded with silence."""
    whole = np.pad(samples, (0, FRAMES * HOP - len(samples)))
    padded = np.pad(whole, FFT_SIZE // 2, mode="reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, FFT_SIZE)[::HOP][:FRAMES]
    power = np.abs(np.fft.rfft(frames * np.hanning(FFT_SIZE + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(make_mel_filters(mels) @ power.T, 1e-10))
    return np.asarray((np.maximum(levels, levels.max() - _DYNAMIC_RANGE) + 4) / 4, np.float32)
