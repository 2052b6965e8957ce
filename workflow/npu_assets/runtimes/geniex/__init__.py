"""GenieX, Qualcomm's successor to Genie, runs the same binaries from a metadata.json."""
