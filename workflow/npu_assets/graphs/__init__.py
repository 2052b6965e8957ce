"""Quantised weights as ONNX graphs for the NPU, in parts that compile one by one."""
