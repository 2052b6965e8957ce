"""The rules are written with this package: plans, keys, the job runner and the terminal."""
