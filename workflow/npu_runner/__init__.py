"""This package runs bundles and scores their results, on the build host and on a device alike.

It is copied to devices as it is, so it never imports npu_assets, and it needs no more than the
packages of envs/device-*.txt.
"""
