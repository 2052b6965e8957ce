"""Frames are the form of 4-bit weights: `frame` defines them, and `search` rounds into them."""
