"""What the graphs of a language model are called: as files and stages, and inside a binary."""

import re
from typing import Literal, NamedTuple, Self

Phase = Literal["prompt", "token"]
PHASES: tuple[Phase, Phase] = ("prompt", "token")

_COMPILED = re.compile(r"(?:[a-z]+_)?ar(\d{1,6})_cl(\d{1,6})_(\d+)_of_(\d+)")


class Place(NamedTuple):
    """A place locates a graph in the pipeline for one context. Parts count from 1."""

    phase: Phase
    part: int
    parts: int

    def __str__(self) -> str:
        return f"{self.phase}_{self.part}_of_{self.parts}"

    @property
    def file(self) -> str:
        """The name of the graph's ONNX file."""
        return f"{self}.onnx"


class GraphName(NamedTuple):
    """A graph's name in AI Hub's form tells Genie its window, its context and its order."""

    window: int
    context: int
    part: int
    parts: int

    @property
    def place(self) -> Place:
        """The graph's place in the pipeline. A window of one token is the token phase."""
        return Place("token" if self.window == 1 else "prompt", self.part, self.parts)

    def __str__(self) -> str:
        sizes = f"ar{self.window}_cl{self.context}"
        return f"{self.place.phase}_{sizes}_{self.part:02}_of_{self.parts:02}"

    @classmethod
    def parse(cls, name: str) -> Self | None:
        """Read the start of a compiled graph's name, or return `None` if it has another form.

        Anything may follow: left to itself, ONNX Runtime's compiler adds a hash.
        """
        found = _COMPILED.match(name)
        return cls(*map(int, found.groups())) if found else None
