"""What every other package builds on: errors, files, progress, processes and the host."""
