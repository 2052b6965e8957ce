"""A runtime's step says here why the runtime cannot run a model, so the bundle goes without it."""

OBSTACLE = "obstacle.txt"
"""The step writes this file in place of the runtime's own."""
