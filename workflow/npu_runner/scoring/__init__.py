"""The host and the device judge results with this same code. It imports no runtime."""
