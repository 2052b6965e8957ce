"""This package prepares, compiles and assembles LiteRT models."""
