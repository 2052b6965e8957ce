"""A rule can make a model's samples, in place of the user's files. Its folder holds these."""

CALIBRATION, EVALUATION = "calibration.npz", "evaluation.npz"
ABOUT = "samples.json"
"""Its key `origin` has the words that reports call the evaluation samples by."""
