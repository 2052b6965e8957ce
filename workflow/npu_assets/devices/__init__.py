"""This package validates bundles on devices, through transports, recordings and kits."""
