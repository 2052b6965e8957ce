"""A signal-to-quantisation-noise ratio (SQNR) is given in decibels, from 0 to 120."""

import numpy as np

EXACT_DB = 120.0


def to_decibels(signal: float, noise: float) -> float:
    """Return the ratio of two energies in decibels. NaN gets 0."""
    if not noise:
        return EXACT_DB
    ratio = signal / noise
    return min(10 * float(np.log10(ratio)), EXACT_DB) if ratio > 1 else 0.0
