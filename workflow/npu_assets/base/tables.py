"""This module lays out columns of text for a terminal or a pipe."""

from collections.abc import Sequence
from io import StringIO

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_UNLIMITED_WIDTH = 1 << 20  # so that no cell is wrapped or cropped


def format_table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Lay rows out as columns: the first `left` flush left, and the rest flush right."""
    count = max(map(len, rows), default=0)
    columns = (Column(justify="left" if index < left else "right") for index in range(count))
    table = Table.grid(*columns, padding=(0, 2))
    for row in rows:
        table.add_row(*map(Text, row))  # rich would read a plain string as markup
    console = Console(file=StringIO(), width=_UNLIMITED_WIDTH, force_terminal=False)
    lines = console.render_lines(table, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)
