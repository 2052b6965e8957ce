"""Choosing a checkpoint's integer weights and activation ranges."""
