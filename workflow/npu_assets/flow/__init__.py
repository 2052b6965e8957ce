"""What the rules need of Python: each entry's settings, keys for results, jobs and the run."""
