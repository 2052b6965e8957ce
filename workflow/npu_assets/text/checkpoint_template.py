"""The chat template that `transformers` would choose from a checkpoint's files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.config.model_files import PROCESSOR_TEMPLATE, TEMPLATE_FILES
from npu_assets.text.chat_template import Conversation, render

_MAX_TEMPLATE_BYTES = 1 << 20
_STRINGS_AS_PARTS = (
    "{% set parted = namespace(messages=[]) %}{% for each in messages %}"
    "{% if each['content'] is string %}{% set parted.messages = parted.messages + "
    "[{'role': each['role'], 'content': [{'type': 'text', 'text': each['content']}]}] %}"
    "{% else %}{% set parted.messages = parted.messages + [each] %}{% endif %}"
    "{% endfor %}{% set messages = parted.messages %}"
)


def _read_named_templates(checkpoint: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """Any template file sets aside all those in tokenizer_config.json."""
    paths = [checkpoint / name for name in TEMPLATE_FILES if (checkpoint / name).is_file()]
    if paths:
        return {
            "default" if path.parent == checkpoint else path.stem: files.read_text(
                path, _MAX_TEMPLATE_BYTES
            )
            for path in paths
        }
    given = settings.get("chat_template")
    if given is None:
        return {}
    if isinstance(given, list):
        given = {item["name"]: item["template"] for item in given}
    named = given if isinstance(given, dict) else {"default": given}
    return TypeAdapter(dict[str, str]).validate_python(named)


def read_template(checkpoint: Path, settings: Mapping[str, Any]) -> str | None:
    """Return the default template, joined with the one named `tool_use` if there is one.

    `settings` is the checkpoint's tokenizer_config.json.
    """
    named = _read_named_templates(checkpoint, settings)
    if not named:
        return None
    if "default" not in named:
        raise BuildError(
            f"The checkpoint has chat templates named {', '.join(named)}, and none named default."
            " Put the one for plain chats in its chat_template.jinja."
        )
    if "tool_use" not in named:
        return named["default"]
    # Jinja drops a template's last newline, and the one after a tag. A plus keeps spaces.
    with_tools, plain = (named[name].removesuffix("\n") for name in ("tool_use", "default"))
    return f"{{% if tools is not none %}}\n{with_tools}{{%+ else %}}\n{plain}{{%+ endif %}}"


def read_processor_template(checkpoint: Path, settings: Mapping[str, Any]) -> str | None:
    """Return a vision-language model's template. Its processor's wins over its tokenizer's.

    One that takes only lists of parts is made to take plain strings too, as GenAI passes them.
    """
    if (checkpoint / PROCESSOR_TEMPLATE).is_file():
        settings = files.read_json(checkpoint / PROCESSOR_TEMPLATE)
    template, question = read_template(checkpoint, settings), "Which way is north?"
    said = Conversation("", [{"role": "user", "content": question}])
    if template and question not in (render(template, said, {}) or question):
        return _STRINGS_AS_PARTS + template
    return template
