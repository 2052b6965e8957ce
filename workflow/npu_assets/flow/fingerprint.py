"""A fingerprint is a digest of all the code that a step can run.

It covers the step's module and every module that it imports, at the top or inside a function. It
also covers their data files and the versions of the libraries that they import. Only comments and
docstrings are left out.
"""

import ast
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple, TypedDict

import yaml

from npu_assets.base import files
from npu_assets.base.resources import PACKAGE
from npu_assets.flow.statcache import StatCache

OWN_PACKAGES = ("npu_assets", "npu_runner")
"""These count by their source. Any other package counts by its version."""

_STEP_RUNNER = "npu_assets.flow.runner"  # it converts every step's arguments
_DISTRIBUTIONS = {"yaml": "pyyaml", "PIL": "pillow", "google": "protobuf"}
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")


class Source(TypedDict):
    """A source holds what a fingerprint needs to know about one Python file."""

    digest: str
    imports: list[str]
    """Dotted names as written, so a relative one starts with a dot."""
    reads_data: bool
    """Whether the code finds files through `__file__`."""


class _Node(NamedTuple):
    digest: str
    imports: list[str]


def _is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _strip_docstrings(node: ast.AST) -> Iterator[ast.AST]:
    """Remove the docstrings below `node`, and yield every statement that remains."""
    for block in _BLOCKS:
        if hasattr(node, block):
            kept = [child for child in getattr(node, block) if not _is_docstring(child)]
            setattr(node, block, kept)
            for child in kept:
                yield child
                yield from _strip_docstrings(child)


def parse_source(path: Path) -> Source:
    """Digest a Python file without its comments and docstrings, and list its imports."""
    tree = ast.parse(path.read_bytes())
    imports: set[str] = set()
    for statement in _strip_docstrings(tree):
        if isinstance(statement, ast.Import):
            imports.update(alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            prefix = "." * statement.level + (f"{statement.module}." if statement.module else "")
            imports.update(prefix + alias.name for alias in statement.names)
    code = ast.dump(tree)
    return Source(digest=files.digest(code), imports=sorted(imports), reads_data="__file__" in code)


def _digest_data(path: Path) -> str:
    if path.suffix == ".yaml":
        return files.digest(yaml.safe_load(path.read_bytes()))
    return files.sha256(path)


def _list_data_files(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name.startswith((".", "__pycache__")) or path.suffix == ".py":
            continue
        yield from _list_data_files(path) if path.is_dir() else [path]


def _make_absolute(name: str, package: str) -> str:
    level = len(name) - len(name.lstrip("."))
    if not level:
        return name
    return f"{package.rsplit('.', level - 1)[0]}.{name[level:]}"


def find_library_version(library: str) -> str:
    """Return the installed version of a library, given the name that it is imported by.

    It is empty for the standard library, and for a library that only a locked environment has.
    The lock of that environment is in the step's key instead.
    """
    if library in sys.stdlib_module_names:
        return ""
    try:
        return metadata.version(_DISTRIBUTIONS.get(library, library))
    except metadata.PackageNotFoundError:
        return ""


class Fingerprints:
    """This computes the fingerprints of the steps whose packages lie in the folder `root`."""

    def __init__(self, stats: StatCache, root: Path = PACKAGE.parent) -> None:
        self._stats, self._root = stats, root
        self._nodes: dict[str, _Node] = {}

    def digest_step(self, function: str) -> str:
        """Return the fingerprint of "module:function", where the module is within npu_assets."""
        module = function.partition(":")[0]
        return files.digest(self.follow_imports(f"npu_assets.{module}", _STEP_RUNNER))

    def follow_imports(self, *modules: str) -> dict[str, str]:
        """Return the digest of each module, and the version of each library, within reach."""
        found: dict[str, str] = {}
        pending = list(modules)
        while pending:
            name = pending.pop()
            if name not in self._nodes:
                self._nodes[name] = self._describe(name)
            if name not in found:
                found[name], imports = self._nodes[name]
                pending += imports
        return {name: digest for name, digest in found.items() if digest}

    def _describe(self, name: str) -> _Node:
        """`name` is a module, a library, or something that is imported from either."""
        parent = name.rpartition(".")[0]
        parents = [parent] if parent else []  # importing a module runs the packages above it
        if name.partition(".")[0] not in OWN_PACKAGES:
            return _Node("" if parent else find_library_version(name), parents)
        stem = self._root.joinpath(*name.split("."))
        if (stem / "__init__.py").is_file():
            path, package = stem / "__init__.py", name
        elif stem.with_suffix(".py").is_file():
            path, package = stem.with_suffix(".py"), parent
        else:
            return _Node("", parents)
        source = self._stats.get(path, parse_source)
        digests = [source["digest"]]
        if source["reads_data"]:
            digests.append(self._digest_folder(path.parent))
        imports = [_make_absolute(imported, package) for imported in source["imports"]]
        if name == "npu_assets":
            imports = []  # they are the public API, which starts builds and which no step calls
        return _Node(files.digest(digests), [*parents, *imports])

    def _digest_folder(self, folder: Path) -> str:
        """Digest all data files below `folder`, since code may compute their names."""
        paths = _list_data_files(folder)
        return files.digest(
            {str(path.relative_to(folder)): self._stats.get(path, _digest_data) for path in paths}
        )
