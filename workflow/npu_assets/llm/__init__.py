"""Language models: AI Hub's tensor layout, and the way from a checkpoint to graphs that have it."""
