"""Hugging Face encoders are exported to ONNX, and built as board models that know their task."""
