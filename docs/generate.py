"""Write the generated pages of docs/reference/ from the config's types, the parser and the rules.

With --check it writes nothing, and fails if a page is out of date.
"""

import os

os.environ["NPU_ASSETS_DESCRIBING"] = "1"  # the config's types read their docstrings only then

import argparse
import ast
import inspect
import json
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import chdir
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from snakemake.api import SnakemakeApi
from snakemake.settings.types import OutputSettings, ResourceSettings

import npu_assets
from npu_assets.cli import make_parser
from npu_assets.config import boards, devices, entry, hub, local, runtime, settings, validation
from npu_assets.config.fields import Settings

REFERENCE = Path(__file__).resolve().with_name("reference")
_NOTICE = "<!-- docs/generate.py writes this page from the code's docstrings. Edit those. -->"

Schema = dict[str, Any]

# Each block of settings, with the anchor and the title of its section.
_SECTIONS: dict[type[Settings], tuple[str, str]] = {
    settings.Config: ("top", "The top level"),
    entry.Entry: ("entry", "Every entry"),
    entry.LlmEntry: ("llm", "Every language model"),
    local.LocalEntry: ("local", "`source: local`"),
    hub.HubExportEntry: ("hub_export", "`source: hub_export`"),
    hub.HubPrebuiltEntry: ("hub_prebuilt", "`source: hub_prebuilt`"),
    hub.BinariesEntry: ("binaries", "`source: binaries`"),
    boards.BoardEntry: ("board", "Every board model"),
    boards.OnnxEntry: ("onnx", "`source: onnx`"),
    boards.LitertEntry: ("litert", "`source: litert`"),
    boards.Preprocessing: ("preprocessing", "`preprocessing`"),
    validation.Validation: ("validation", "`validation` of every entry"),
    validation.LlmValidation: ("llm-validation", "`validation` of a language model"),
    validation.Answer: ("answer", "`validation.answers`"),
    local.LocalValidation: ("local-validation", "`validation` of a local build"),
    boards.BoardValidation: ("board-validation", "`validation` of a board model"),
    boards.OutputLimits: ("output", "`validation.outputs`"),
    boards.LitertValidation: ("litert-validation", "`validation` of a LiteRT model"),
    runtime.Runtime: ("runtime", "`runtime`"),
    runtime.Sampling: ("sampling", "`runtime.sampling`"),
    runtime.DeviceFilter: ("filter", "`runtime.device_filtering_options`"),
    devices.Device: ("device", "Every device"),
    devices.PythonDevice: ("python-device", "A device with Python"),
    devices.ConnectedDevice: ("connected-device", "A connected device"),
    devices.LocalDevice: ("local-device", "`transport: local`"),
    devices.SshDevice: ("ssh", "`transport: ssh`"),
    devices.AdbDevice: ("adb", "`transport: adb`"),
    devices.HubDevice: ("hub", "`transport: hub`"),
    devices.KitDevice: ("kit", "`transport: kit`"),
}
_LINKS = {block.__name__: f"[{title}](#{anchor})" for block, (anchor, title) in _SECTIONS.items()}
_TAGS = ("source", "transport")
_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "over", "maximum": "at most"}
_DRAWN_ENTRIES = ("smollm2_135m", "llama32_3b", "qwen3_4b", "minilm")


def _format_value(value: object) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _describe_type(schema: Schema) -> str:
    if "$ref" in schema:
        return _LINKS[schema["$ref"].rpartition("/")[2]]
    if options := schema.get("anyOf") or schema.get("oneOf"):
        allowed = (option for option in options if option.get("type") != "null")
        return ", or ".join(map(_describe_type, allowed))
    if "const" in schema:
        return _format_value(schema["const"])
    if "enum" in schema:
        return " | ".join(map(_format_value, schema["enum"]))
    if schema["type"] == "array":
        return f"list of {_describe_type(schema['items'])}"
    if schema["type"] == "object":
        return f"mapping from name to {_describe_type(schema['additionalProperties'])}"
    name = str(schema.get("format") or schema["type"])
    bounds = ", ".join(f"{word} {schema[key]:,}" for key, word in _BOUNDS.items() if key in schema)
    return f"{name} ({bounds})" if bounds else name


def _describe_setting(block: type[Settings], key: str, schema: Schema) -> Iterator[str]:
    owners = (base for base in block.__mro__ if issubclass(base, Settings))
    texts = (owner.model_fields[key].description for owner in owners if key in owner.model_fields)
    if not (description := next(filter(None, texts), None)):
        sys.exit(f"error: {block.__name__}.{key} has no docstring. Write one below it.")
    facts = f"**Type:** {_describe_type(schema)}."
    if block.model_fields[key].is_required():
        facts += " **Required.**"
    elif "$ref" not in schema and schema.get("default") not in (None, "", []):
        facts += f" **Default:** {_format_value(schema['default'])}."
    yield f'### <a id="{_SECTIONS[block][0]}.{key}"></a>`{key}`'
    yield description
    yield facts


def _describe_block(block: type[Settings]) -> Iterator[str]:
    """Yield the section of the settings that `block` adds to the blocks that it extends."""
    anchor, title = _SECTIONS[block]
    extended = [base for base in block.__mro__[1:] if base in _SECTIONS]
    own_classes = block.__mro__[: block.__mro__.index(extended[0] if extended else Settings)]
    own = {key for each in own_classes for key in inspect.get_annotations(each)}
    yield f'## <a id="{anchor}"></a>{title}'
    yield inspect.getdoc(block) or ""
    if extended:
        yield f"See also: {'; '.join(_LINKS[base.__name__] for base in reversed(extended))}."
    for key, schema in block.model_json_schema(mode="serialization")["properties"].items():
        is_in_title = key in _TAGS and "const" in schema
        if key in own and not is_in_title:
            yield from _describe_setting(block, key, schema)


def describe_settings() -> Iterator[str]:
    yield "# Settings"
    yield (
        "These are all the keys of the config. [Config files](config.md) says where they are read"
        " from, and [Concepts](../concepts.md) defines the terms. A list of one item may be written"
        " as that item."
    )
    yield "\n".join(f"- {link}" for link in _LINKS.values())
    for block in _SECTIONS:
        yield from _describe_block(block)


def _describe_argument(action: argparse.Action) -> str:
    value = str(action.metavar or action.dest.upper())
    if action.choices:
        value = "|".join(action.choices)
    if action.nargs in ("*", "+"):
        value += "..."
    if not action.option_strings:
        usage = f"`[{value}]`" if action.nargs in ("*", "?") else f"`{value}`"
    else:
        value = "" if action.nargs == 0 else f" {value}"
        usage = ", ".join(f"`{flag}{value}`" for flag in action.option_strings)
    if not action.help:
        sys.exit(f"error: the argument {usage} has no help. Give it one.")
    note = f" (default: `{action.default}`)" if action.default else ""
    if action.option_strings and action.required:
        note = " (required)"
    return f"- {usage}: {action.help}{note}"


def describe_commands() -> Iterator[str]:
    yield "# Commands"
    yield (
        "In a checkout, put `scripts/run` before each command, or activate `.venv`."
        " `npu-assets --version` prints the release."
    )
    [commands] = (a.choices for a in make_parser()._actions if isinstance(a.choices, dict))
    yield "\n".join(
        f"- [`{name}`](#npu-assets-{name}): {parser.description.splitlines()[0]}"
        for name, parser in commands.items()
    )
    for name, parser in commands.items():
        yield f"## `npu-assets {name}`"
        yield parser.description.strip()
        if arguments := [action for action in parser._actions if action.dest != "help"]:
            yield "Arguments:"
            yield "\n".join(map(_describe_argument, arguments))


def _describe_fields(kind: type) -> Iterator[str]:
    [definition] = ast.parse(inspect.getsource(kind)).body
    assert isinstance(definition, ast.ClassDef)
    for field, following in pairwise(definition.body):
        match field, following:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(text))):
                yield f"- `{name}`: {' '.join(text.split())}"


def describe_python() -> Iterator[str]:
    yield "# The Python API"
    yield "The package `npu_assets` offers the names below. Nothing else in it is public."
    yield inspect.cleandoc("""
        ```python
        import npu_assets

        try:
            for built in npu_assets.build("smollm2_135m", workdir="models", cores=4):
                print(built.name, built.path, built.verdict)
                npu_assets.verify(built.path)
        except npu_assets.BuildError as error:
            print(error)  # the cause and the fix
        ```
    """)
    for name in sorted(npu_assets.__all__, key=lambda name: (name[0].isupper(), name)):
        member = getattr(npu_assets, name)
        yield f"## `{name}`"
        if inspect.isfunction(member):
            [definition] = ast.parse(inspect.getsource(member)).body
            assert isinstance(definition, ast.FunctionDef) and definition.returns
            yield f"`{name}({ast.unparse(definition.args)}) -> {ast.unparse(definition.returns)}`"
        yield inspect.getdoc(member) or ""
        if inspect.isclass(member):
            yield "\n".join(_describe_fields(member))


def _drop_implied(edges: set[tuple[str, str]]) -> set[tuple[str, str]]:
    """Return the edges that no longer path implies."""

    @cache
    def find_later(rule: str) -> set[str]:
        following = {second for first, second in edges if first == rule}
        return following.union(*map(find_later, following))

    return {(a, b) for a, b in edges if not any(b in find_later(c) for c in find_later(a))}


def _draw_rules(published: Any) -> str:
    """Draw the rules behind a published result, as a Mermaid flowchart."""
    edges = {
        (need.step, result.step) for result in published.walk_upstream() for need in result.needs
    }
    lines = (
        f"    {rule} --> {' & '.join(second for _, second in pairs)}"
        for rule, pairs in groupby(sorted(_drop_implied(edges)), key=lambda edge: edge[0])
    )
    return "\n".join(["```mermaid", "flowchart TB", *lines, "```"])


def describe_rules() -> Iterator[str]:
    snakefile = REFERENCE.parents[1] / "Snakefile"
    with (
        tempfile.TemporaryDirectory() as empty,
        chdir(empty),
        SnakemakeApi(OutputSettings()) as api,
    ):
        workflow = api.workflow(ResourceSettings(cores=1), snakefile=snakefile)._workflow
        keys, _ = workflow.globals["flow"].take_inventory()
    yield "# Rules"
    yield (
        "Each rule shows its inputs, its settings and the function that it runs, and [the"
        " Snakefile](../../workflow/Snakefile) says how to read one. The graphs are those of four"
        " shipped entries. They leave out each edge that a longer path implies, and the rule that"
        " installs the exporter or Qualcomm's downloader."
    )
    published = {r.plan.target: r for r in keys.results.values() if r.step == "publish"}
    for name in _DRAWN_ENTRIES:
        yield f"## `assets/{name}`"
        yield _draw_rules(published[f"assets/{name}"])
    for file, rules in groupby(workflow.rules, key=lambda rule: Path(str(rule.snakefile)).name):
        yield f"## [rules/{file}](../../rules/{file})"
        yield "\n".join(f"- `{r.name}`: {r.docstring.strip().splitlines()[0]}" for r in rules)


def _join(paragraphs: Iterable[str]) -> str:
    return "\n\n".join(filter(None, [_NOTICE, *paragraphs])) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a page is out of date")
    is_check = parser.parse_args().check
    pages = {
        "settings.md": describe_settings(),
        "commands.md": describe_commands(),
        "python.md": describe_python(),
        "rules.md": describe_rules(),
    }
    for name, paragraphs in pages.items():
        path, text = REFERENCE / name, _join(paragraphs)
        if not is_check:
            path.write_text(text, encoding="utf-8")
        elif path.read_text(encoding="utf-8") != text:
            sys.exit(f"error: {path} is out of date. Run: scripts/run python docs/generate.py")


if __name__ == "__main__":
    main()
