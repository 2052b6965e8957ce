"""A vision-language model's tower is built here, and joined to its decoder."""
