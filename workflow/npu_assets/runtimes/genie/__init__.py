"""This package holds all that is particular to Genie, Qualcomm's runtime for phones."""
