"""LiteRT models: preparing, compiling and assembling."""
