"""Whisper goes from its checkpoint to a twin and a bundle here, and is run and checked."""
