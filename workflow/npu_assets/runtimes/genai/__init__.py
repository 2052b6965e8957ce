"""This package builds the ONNX Runtime GenAI pipeline around a set of context binaries."""
