"""Filling a page's template. Users' text is escaped, and nothing is loaded from elsewhere."""

from pathlib import Path
from typing import Any

import jinja2

from npu_assets.report import figures


def write_html(output: Path, template: Path, **content: Any) -> None:
    """Render a Jinja template to `output`, with every value escaped for HTML."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(template.parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"size": figures.format_size, "number": figures.format_number}
    page = environment.get_template(template.name).render(**content)
    output.write_text(page, encoding="utf-8", errors="replace")
