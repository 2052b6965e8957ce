"""A checkpoint's family, weights and blocks, and the float reference that judges a build."""
