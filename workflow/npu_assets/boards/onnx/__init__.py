"""This package prepares, quantises, compiles and assembles ONNX models."""
