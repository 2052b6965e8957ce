"""An encoder's bundle and twin hold all that leads from a text or a picture to the answer."""
