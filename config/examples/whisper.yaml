# The encoder that whisper_encoder.py exports. See docs/guides/board.md.
models:
  whisper_encoder:
    source: onnx
    path: whisper/encoder.onnx
    calibration: whisper/speech.npz
    precision: fp16
    chip: iq-9075
    validation: {samples: 1}
