"""Text is streamed only once it cannot turn out to be the start of a stop sequence."""

from collections.abc import Iterable


class StopScanner:
    """A scanner takes a text piece by piece, and passes on all that comes before the first stop."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._starts = {stop[:end] for stop in self._stops for end in range(1, len(stop))}
        self.held = ""
        """The text that has not been passed on. After a stop, it starts with that."""
        self.has_stopped = False

    def feed(self, piece: str) -> str:
        """Return as much text as is now certain to come before any stop."""
        text = self.held + piece
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            end, self.has_stopped = min(found), True
        else:
            end = next((i for i in range(len(text)) if text[i:] in self._starts), len(text))
        self.held = text[end:]
        return text[:end]
