"""This package compiles an ONNX model with the programs of the QAIRT SDK."""
