"""Rendering a bundle's model card and example programs."""

import re
import shlex
from pathlib import Path

import jinja2

from npu_assets.base import files, progress
from npu_assets.base.errors import BuildError
from npu_assets.bundle.manifest import Manifest
from npu_assets.config.model_files import LICENCES, matching

_MAX_CARD_BYTES = 16 << 20


def read_licence(checkpoint: Path) -> str | None:
    """Return the licence that the front matter of the checkpoint's own card names."""
    card = checkpoint / "README.md"
    try:
        text = files.read_text(card, _MAX_CARD_BYTES) if card.is_file() else ""
    except BuildError as error:
        progress.say(f"  The checkpoint's licence is not known. {error}")
        return None
    front = re.match(r"---\s*\n(.*?)\n---", text, re.DOTALL)
    found = front and re.search(r"^license:\s*['\"]?([\w.+-]+)", front[1], re.MULTILINE)
    return found[1] if found else None


def _format_cell(value: object) -> str:
    """Write any text as a code span in a table, where Markdown and HTML mean nothing."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))
    text = re.sub(r"(\\*)\|", r"\1\1\\|", shown) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def render(template: Path, folder: Path, manifest: Manifest | None, **values: object) -> None:
    """Write `<module>.<name>.j2` as `folder/<name>`. The rest of the bundle is there already."""
    jinja = jinja2.Environment(
        loader=jinja2.FileSystemLoader(template.parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    jinja.filters |= {"cell": _format_cell, "quote": shlex.quote}
    text = jinja.from_string(template.read_text("utf-8")).render(
        manifest=manifest,
        present=sorted(path.name for path in folder.iterdir()),
        licences=[path.name for path in matching(folder, LICENCES)],
        **values,
    )
    (folder / template.stem.partition(".")[2]).write_text(text, encoding="utf-8")
