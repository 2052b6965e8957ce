"""This package builds bundles from ONNX and LiteRT models, as opposed to language models."""
