"""These are the commands of a device or a kit. Each runs with the folder npu_runner beside it."""
