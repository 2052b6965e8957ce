"""Bundles: manifest, check results, model card, publishing, archives and comparison."""
