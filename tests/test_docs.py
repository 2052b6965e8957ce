"""The manual's commands, config, code and links hold, and its generated pages are current."""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tomllib
from functools import cache

import pytest
from markdown_it import MarkdownIt
from snakemake.cli import get_argument_parser, parse_config

from npu_assets import cli
from npu_assets.bundle.manifest import read_tool_versions
from npu_assets.config.load import load_config
from npu_assets.config.settings import Config
from npu_assets.text.examples import read_examples
from npu_assets.text.tasks import read_tasks
from support.projects import REPOSITORY

PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")])
LANGUAGES = {"console", "jsonl", "mermaid", "python", "sh", "snakemake", "text", "yaml"}
TARGET = re.compile(
    r"(?:assets|twins)/(?P<a>[^/]+)|dist/(?P<b>.+)\.tar|kits/(?P<c>.+)-(?:win_arm64|linux_aarch64)"
    r"|reports/(?P<d>[^/]+)/(?:validation\.json|report\.html|devices/(?P<device>.+)\.json)"
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
our_parser, snakemake_parser = cache(cli.make_parser), cache(get_argument_parser)


@cache
def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def find_blocks(page, language):
    return [t.content for t in parse(page) if t.type == "fence" and t.info == language]


def find_spans(page, *kinds):
    return [span for token in parse(page) for span in token.children or () if span.type in kinds]


def find_commands(page):
    """Yield the words of each command: the lines of `sh`, and those after a prompt in `console`."""
    typed = [re.findall(r"^\$ (.*)", block, re.M) for block in find_blocks(page, "console")]
    scripts = [block.replace("\\\n", "").splitlines() for block in find_blocks(page, "sh")]
    for lines in typed + scripts:
        for line in lines:
            words = shlex.split(line.partition(" > ")[0], comments=True)
            while words and (words[0] == "scripts/run" or re.match(r"\w+=", words[0])):
                words.pop(0)
            if words:
                yield words


def read_blocks(page, folder):
    """Save each YAML block, and return the files. A later block may add to an earlier one."""
    paths = []
    for number, block in enumerate(find_blocks(page, "yaml")):
        paths.append(folder / f"block{number}.yaml")
        paths[-1].write_text(block)
    return paths


def check_targets(config, targets):
    for target in targets:
        if target == "release":
            assert config.release
            continue
        found = TARGET.fullmatch(target)
        assert found, f"{target} is not a target"
        config.select(next(filter(None, found.groups())))
        assert found["device"] in (None, *config.devices)


def check_snakemake(words, blocks, folder, configfiles=()):
    args = snakemake_parser().parse_args(words)
    named = [REPOSITORY / path for path in (*configfiles, *(args.configfile or ()))]
    config = load_config([*blocks, *named], parse_config(args.config), folder)
    check_targets(config, args.targets)
    for rule in args.forcerun or ():
        assert f"- `{rule}`:" in (REPOSITORY / "docs/reference/rules.md").read_text()


def check_ours(words, blocks, folder):
    args, others = our_parser().parse_known_args(words)
    if words[0] == "build" and args.chip:
        [checkpoint] = args.names
        entry = {"source": "local", "checkpoint": checkpoint, "chip": args.chip}
        blocks.append(folder / f"one-off-{len(blocks)}.json")
        blocks[-1].write_text(json.dumps({"models": {checkpoint.rpartition("/")[2]: entry}}))
        check_snakemake(others, blocks, folder, args.configfile)
        return
    if words[0] == "build":
        targets = [n if "/" in n or n == "release" else f"assets/{n}" for n in args.names]
        check_snakemake([*targets, *others], blocks, folder, args.configfile)
        assert not args.profile or (REPOSITORY / "profiles" / args.profile).is_dir()
        return
    assert not others
    config = load_config(blocks, folder=folder)
    for name in getattr(args, "names", ()):
        config.select(name)
    paths = (getattr(args, key, None) for key in ("folder", "bundle", "a", "b"))
    check_targets(config, map(str, filter(None, paths)))


@each_page
def test_commands_parse_and_name_what_exists(page, tmp_path):
    blocks = read_blocks(page, tmp_path)
    for program, *words in find_commands(page):
        if program == "npu-assets":
            check_ours(words, blocks, tmp_path)
        elif program == "snakemake":
            check_snakemake(words, blocks, tmp_path)
        for word in (program, *words):
            if path := re.match(r"(\.ci|benchmarks|config|docs|envs|scripts)/[\w./-]+", word):
                assert (REPOSITORY / path[0]).exists(), word


@each_page
def test_commands_and_settings_in_the_text_exist(page):
    [commands] = (a for a in our_parser()._actions if isinstance(a, argparse._SubParsersAction))
    known = json.loads((REPOSITORY / "config/schema.json").read_text())["$defs"].values()
    settings = {key for block in known for key in block["properties"]} | set(Config.model_fields)
    for span in find_spans(page, "code_inline"):
        if found := re.match(r"npu-assets ([a-z]+)(.*)", span.content):
            flags = commands.choices[found[1]]._option_string_actions
            assert set(re.findall(r" (--?[\w-]+)", found[2])) <= set(flags), span.content
        elif found := re.match(r"(?:validation|runtime)\.(?!json)(\w+)", span.content):
            assert found[1] in settings, span.content
        elif found := re.match(r"(?:\.ci|benchmarks|config|docs|scripts)/[\w./-]+", span.content):
            places = (REPOSITORY, REPOSITORY / "workflow/npu_assets")
            assert any((place / found[0]).exists() for place in places), span.content


@each_page
def test_blocks_of_config_code_and_data_are_valid(page, tmp_path):
    assert {token.info for token in parse(page) if token.type == "fence"} <= LANGUAGES
    blocks = read_blocks(page, tmp_path)
    for count in range(len(blocks)):
        load_config(blocks[: count + 1], folder=tmp_path)
    for block in find_blocks(page, "python"):
        compile(block, page.name, "exec")
    for block in find_blocks(page, "jsonl"):
        (lines := tmp_path / "lines.jsonl").write_text(block)
        read = read_tasks if '"prompt"' in block else read_examples
        assert len(list(read(lines))) == len(block.splitlines())


def find_anchors(page):
    """Return the ids that GitHub gives a page's headings, and those that the page sets itself."""
    tokens = parse(page)
    titles = (tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open")
    slugs = {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
    return slugs | set(re.findall(r'<a id="(.*?)">', page.read_text(encoding="utf-8")))


def find_links(page):
    spans = find_spans(page, "link_open", "image")
    addresses = (span.attrs.get("href") or span.attrs["src"] for span in spans)
    for address in (address for address in addresses if "://" not in address):
        path, _, anchor = address.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def check_link(path, anchor):
    assert path.exists(), path
    assert not anchor or anchor in find_anchors(path), f"{path.name} has no #{anchor}"


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in find_links(page):
        check_link(path, anchor)


def test_the_readme_links_to_every_page():
    readme = REPOSITORY / "README.md"
    assert set(PAGES) - {path for path, _ in find_links(readme)} == {readme}


def read_rows(page):
    """Return the cells of each table row, without emphasis."""
    lines = (line for line in page.read_text(encoding="utf-8").splitlines() if line[:2] == "| ")
    return [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in lines]


def test_the_readme_s_figures_are_those_of_the_benchmarks():
    def find_figures(page):
        rows = (row for row in read_rows(page) if len(row) >= 4 and re.fullmatch(r"[\d.]+", row[3]))
        return {(re.match(r"[\w.-]*", row[1])[0], *row[2:4]) for row in rows}

    headline = find_figures(REPOSITORY / "README.md")
    assert {"npu-assets", "llama.cpp"} <= {quantiser for quantiser, *_ in headline}
    assert headline <= find_figures(REPOSITORY / "docs/benchmarks.md")


def test_every_shipped_entry_is_listed_with_its_source(tmp_path):
    shipped = load_config([], folder=tmp_path).models
    rows = (row for row in read_rows(REPOSITORY / "docs/reference/config.md") if len(row) == 3)
    listed = {name: row[1].strip("`") for row in rows for name in re.findall(r"`(.*?)`", row[0])}
    assert listed == {name: entry.source for name, entry in shipped.items()}


def test_the_code_names_only_pages_that_exist():
    folders = ("benchmarks", "config", "envs", "profiles", "rules", "scripts", "workflow")
    paths = (path for folder in folders for path in (REPOSITORY / folder).rglob("*"))
    sources = (path for path in paths if path.is_file() and path.suffix != ".pyc")
    mention = re.compile(rb"\b(docs/[\w/-]+\.md)(?:#([\w-]+))?")
    named = {found for path in sources for found in mention.findall(path.read_bytes())}
    assert named
    for page, anchor in named:
        check_link(REPOSITORY / page.decode(), anchor.decode())


def test_the_generated_pages_are_current():
    command = [sys.executable, REPOSITORY / "docs/generate.py", "--check"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_release_number_agrees(capsys):
    version = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    with pytest.raises(SystemExit):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"npu-assets {version}\n"
    assert read_tool_versions([]) == {"npu-assets": version}  # a manifest's `tools`
    assert re.search(r"^## (\d.*)", (REPOSITORY / "CHANGELOG.md").read_text(), re.M)[1] == version
