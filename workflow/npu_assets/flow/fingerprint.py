"""A digest of the code that one function can reach, and of the libraries behind it.

It follows names from definition to definition. Comments, docstrings and the wording of errors and
progress are no part of it.
"""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from npu_assets.base import files
from npu_assets.base.resources import PACKAGE
from npu_assets.flow.statcache import StatCache

_DISTRIBUTIONS = {"yaml": "pyyaml", "PIL": "pillow", "google": "protobuf"}
_ONLY_WORDS = ("base.errors", "base.progress")
_WORDS_FROM = {"say": 0, "Meter": 0, "track": 1, "fault_at": 1, "read_versioned": 2}
_WORDS_AT = {"run_tool": 1, "isolated": 1}
_PHRASES = ast.Constant | ast.JoinedStr | ast.IfExp | ast.BinOp
_BODY, _DATA = "", "__file__"


class _Unworded(ast.NodeTransformer):
    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        kind = node.exc.func if isinstance(node.exc, ast.Call) else node.exc
        return ast.Raise(ast.Constant(ast.unparse(kind) if kind else None))

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        self.generic_visit(node)
        match node.value:
            case (
                ast.Constant()
                | ast.Call(func=ast.Name("say") | ast.Attribute(ast.Name("progress")))
            ):
                return None
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = getattr(node.func, "attr", getattr(node.func, "id", ""))
        node.args = node.args[: _WORDS_FROM.get(name)]
        node.args = [word for at, word in enumerate(node.args) if at != _WORDS_AT.get(name)]
        return self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        """A phrase that was put together only to be raised or said goes as well."""
        self.generic_visit(node)
        for _ in range(3):  # a phrase can be made of phrases
            if not _blank_unread_phrases(node):
                break
        return node


def _blank_unread_phrases(function: ast.FunctionDef) -> bool:
    """Whether there were any."""
    nodes, found = list(ast.walk(function)), False
    read = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
    for line in (n for n in nodes if isinstance(n, ast.Assign | ast.AugAssign)):
        match line:
            case ast.Assign([ast.Name(name)], value) | ast.AugAssign(ast.Name(name), _, value) if (
                name not in read and isinstance(value, _PHRASES)
            ):
                line.value, found = ast.Constant(""), True
    return found


def _imports(tree: ast.AST) -> Iterator[tuple[str, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((a.asname or a.name.partition(".")[0], a.name) for a in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((a.asname or a.name, f"{node.module}.{a.name}") for a in node.names)


def _uses(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Each name that is read, with the attribute that is taken of it, if any."""
    match node:
        case ast.Attribute(ast.Name(name), attribute):
            yield name, f".{attribute}"
        case ast.Name(name):
            yield name, ""
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _uses(child)


def definitions_in(path: Path) -> dict[str, list[str]]:
    """For each top-level name, a digest and then what it uses. A module's own names start with a
    dot. Statements that define nothing are listed under `_BODY`."""
    tree = _Unworded().visit(ast.parse(path.read_bytes()))
    imported = dict(_imports(tree))
    groups: dict[str, list[ast.stmt]] = defaultdict(list)
    for line in tree.body:
        if isinstance(line, ast.FunctionDef | ast.ClassDef):
            groups[line.name].append(line)
        elif isinstance(line, ast.Assign | ast.AnnAssign):
            targets = line.targets if isinstance(line, ast.Assign) else [line.target]
            for name, _ in (use for target in targets for use in _uses(target)):
                groups[_BODY if name in imported else name].append(line)
        elif not isinstance(line, ast.Import | ast.ImportFrom):
            groups[_BODY].append(line)
    found = {name: ["", source] for name, source in imported.items()}
    for name, lines in groups.items():
        uses = {
            f".{used}" if used in groups or used == _DATA else imported[used] + attribute
            for line in lines
            for used, attribute in _uses(line)
            if used in groups or used in imported or used == _DATA
        }
        found[name] = [files.digest(list(map(ast.dump, lines))), *sorted(uses)]
    return found


def _content(path: Path) -> str:
    if path.suffix == ".yaml":
        return files.digest(yaml.safe_load(path.read_bytes()))
    return files.sha256(path)


def _version(library: str) -> str:
    try:
        is_standard = library in sys.stdlib_module_names
        return "" if is_standard else metadata.version(_DISTRIBUTIONS.get(library, library))
    except metadata.PackageNotFoundError:
        return ""


class Fingerprints:
    """Code that reads `__file__` counts with the data files named like its module."""

    def __init__(self, stats: StatCache, package: Path = PACKAGE) -> None:
        self._stats, self._package = stats, package
        self._describe, self._module = cache(self._lookup), cache(self._read)
        self.of = cache(self._of)

    def _of(self, function: str) -> str:
        """`function` is "module:function" within the package."""
        found: dict[str, str] = {}
        pending = [f"{self._package.name}.{function.replace(':', '.')}"]
        while pending:
            if (name := pending.pop()) not in found:
                found[name], *uses = self._describe(name)
                pending += uses
        return files.digest({name: digest for name, digest in found.items() if digest})

    def _read(self, module: str) -> tuple[Path, dict[str, Any]] | None:
        stem = self._package.parent.joinpath(*module.split("."))
        source = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        return (source, self._stats.get(source, definitions_in)) if source.is_file() else None

    def _lookup(self, name: str) -> list[str]:
        top, _, below = name.partition(".")
        if top != self._package.name:
            return ["", top] if below else [_version(top)]
        if below.startswith(_ONLY_WORDS):
            return [""]
        if whole := name.rstrip(".") == name and self._module(name):
            return ["", *(f"{name}.{own}" for own in whole[1])]
        module, _, own = name.rpartition(".")
        if not (found := self._module(module)):
            return ["", module]  # an attribute of a definition
        source, definitions = found
        if own == _DATA:
            data = sorted(set(source.parent.glob(f"{source.stem}.*")) - {source})
            return [files.digest([self._stats.get(path, _content) for path in data])]
        digest, *uses = definitions.get(own, [""])
        return [digest, f"{module}.{_BODY}", *(module + u if u[0] == "." else u for u in uses)]
