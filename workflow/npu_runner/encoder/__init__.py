"""This package takes an encoder from a text or a picture to its answer, without PyTorch.

Every encoder's bundle holds a copy, so its modules import one another by relative names.
"""
