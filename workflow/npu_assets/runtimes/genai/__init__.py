"""The ONNX Runtime GenAI pipeline around a set of context binaries."""
