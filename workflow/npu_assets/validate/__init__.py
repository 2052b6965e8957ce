"""The checks of this package gate publishing."""
