"""A checkpoint: its family, its weights, and the float model that they define."""
