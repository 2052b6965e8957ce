"""What a tower's graphs, and the wrapper around them, call their inputs and outputs."""

PIXELS = "pixels"
PATCHES, POSITIONS = "tower_patches", "tower_positions"
COS, SIN = "tower_cos", "tower_sin"
PICTURE_MASK, WINDOW_MASK = "tower_picture_mask", "tower_window_mask"

POSITION_TABLE = "position_table.npy"
"""This lies beside the graphs, for the wrapper to stretch over a picture's patches."""
CALIBRATION_TILES = "tiles.npz"
"""The step that chooses the calibration chats leaves the tower's share of their tiles here."""


def name_features(level: int) -> str:
    """Name the output with the tokens' embeddings, or for a further level DeepStack's rows."""
    return f"image_features_{level}"
