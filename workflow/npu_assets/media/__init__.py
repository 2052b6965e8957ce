"""Sound files are read here, as people save them."""
