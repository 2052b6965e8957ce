"""Which changes to the code count as changes to a step."""

import pytest

from npu_assets.flow import fingerprint
from npu_assets.flow.statcache import StatCache

SOURCES = {
    "npu_assets/__init__.py": "setup(1)\ndef __getattr__(name):\n    from npu_assets import api",
    "npu_assets/api.py": "X = 10",
    "npu_assets/unused.py": "X = 20",
    "npu_assets/flow/runner.py": "X = 30",
    "npu_assets/step.py": '''"""Module doc."""
import numpy.linalg
from npu_assets.deep.names import Sizes
from npu_assets.deep import helper
def run(items):
    """Function doc."""
    say("so far, so good")
    if not items:
        raise ValueError("Nothing is there.")
    try:
        return helper.f()  # a remark
    except KeyError:
        import npu_runner.scores
def other():
    return "never called"
''',
    "npu_assets/deep/__init__.py": "setup(2)",
    "npu_assets/deep/helper.py": "def f():\n    from .. import lazy\n    from .near import X\n"
    "    return __file__",
    "npu_assets/deep/near.py": "X = 40",
    "npu_assets/deep/names.py": 'class Sizes:\n    N = 50\n    """Attribute doc."""',
    "npu_assets/deep/table.yaml": "size: 60 # why",
    "npu_assets/deep/texts/any.txt": "data",
    "npu_assets/lazy.py": "X = 70",
    "npu_assets/notes.txt": "never read",
    "npu_runner/__init__.py": "",
    "npu_runner/scores.py": "from npu_runner import support",
    "npu_runner/support.py": "X = 80",
    "npu_runner/agent.py": "X = 90",
}


@pytest.fixture
def digest(tmp_path):
    def digest(name="npu_assets/step.py", old="", new=""):
        assert old in SOURCES[name]
        for file, text in (SOURCES | {name: SOURCES[name].replace(old, new)}).items():
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).write_text(text)
        stats = StatCache(tmp_path / "cache.json")
        return fingerprint.Fingerprints(stats, tmp_path).digest_step("step:run")

    return digest


@pytest.mark.parametrize(
    "change",
    [
        ("npu_assets/step.py", "not items", "items"),
        ("npu_assets/step.py", "so good", "so bad"),
        ("npu_assets/step.py", "Nothing is there", "It is empty"),
        ("npu_assets/step.py", "never called", "other"),
        ("npu_assets/__init__.py", "1", "0"),
        ("npu_assets/flow/runner.py", "30", "31"),
        ("npu_assets/deep/__init__.py", "2", "0"),
        ("npu_assets/deep/near.py", "40", "41"),
        ("npu_assets/deep/names.py", "50", "51"),
        ("npu_assets/deep/table.yaml", "60", "61"),
        ("npu_assets/deep/texts/any.txt", "data", "other"),
        ("npu_assets/lazy.py", "70", "71"),
        ("npu_runner/support.py", "80", "81"),
    ],
)
def test_all_that_a_step_imports_counts(digest, change):
    assert digest() != digest(*change)


@pytest.mark.parametrize(
    "change",
    [
        *(("npu_assets/step.py", old, "Other") for old in ("Module", "Function", "a remark")),
        ("npu_assets/step.py", '    """Function doc."""\n', "\n\n"),
        ("npu_assets/deep/names.py", "Attribute", "Other"),
        ("npu_assets/deep/table.yaml", "why", "because"),
        ("npu_assets/api.py", "10", "11"),
        ("npu_assets/unused.py", "20", "21"),
        ("npu_assets/notes.txt", "never", "not"),
        ("npu_runner/agent.py", "90", "91"),
    ],
)
def test_comments_docstrings_and_other_modules_do_not_count(digest, change):
    assert digest() == digest(*change)


@pytest.mark.parametrize(("library", "counts"), [("numpy", True), ("scipy", False)])
def test_an_imported_library_counts_by_its_version(digest, monkeypatch, library, counts):
    before, version = digest(), fingerprint.metadata.version
    monkeypatch.setattr(
        fingerprint.metadata, "version", lambda name: "99" if name == library else version(name)
    )
    assert (digest() != before) == counts
