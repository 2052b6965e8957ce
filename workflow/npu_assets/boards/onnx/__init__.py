"""ONNX models: preparing, compiling and assembling."""
