"""GenAI's own errors do not say which filter a chat template needs and it lacks. This does."""

from collections.abc import Callable

import jinja2
from jinja2 import nodes

from npu_assets.runtimes.genai.template_prelude import AFFIX_METHODS, CASE_METHODS, FILTERS
from npu_assets.text.chat_template import ENVIRONMENT, without_generation_tags

_GENAI_METHODS = ("strip", "lstrip", "rstrip", "split", "startswith", "endswith")
_LACKING_METHODS = set(dir(str)) - {*_GENAI_METHODS, *CASE_METHODS, *AFFIX_METHODS}


def list_gaps(template: str, has_filter: Callable[[str], bool]) -> list[str]:
    """Name the template's filters and string methods that GenAI lacks and no rewriting supplies."""
    try:
        tree = ENVIRONMENT.parse(without_generation_tags(template))
    except jinja2.TemplateSyntaxError:
        return []
    filters = {node.name for node in tree.find_all(nodes.Filter)} - FILTERS.keys()
    called = (call.node for call in tree.find_all(nodes.Call))
    methods = {node.attr for node in called if isinstance(node, nodes.Getattr)} & _LACKING_METHODS
    return [
        *(f"the filter `{name}`" for name in sorted(filters) if not has_filter(name)),
        *(f"the method `{name}`" for name in sorted(methods)),
    ]
