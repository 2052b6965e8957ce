"""Which changes to the code count as changes to a step."""

import pytest

from npu_assets.flow import fingerprint
from npu_assets.flow.statcache import StatCache

SOURCES = {
    "__init__.py": "VERSION = 1",
    "step.py": '''"""Doc."""
import numpy
from kit import helper, whole
from kit.deep.names import Sizes
_ADVICE = "Try again."
def run(items):
    for item in track(items, "Counting"):
        if not item:
            what = "One item" if items else "Nothing"
            cause = f"{what} is empty."
            raise ValueError(cause + _ADVICE)
        progress.say("so far, so good")
        title = "kept"
    return numpy.sum(helper.f(), Sizes.N, title, vars(whole))
def other():
    return "unused"
''',
    "helper.py": "LIMIT = 10\nsetup(1)\ndef f():\n    from kit import lazy\n"
    "    return lazy.X + LIMIT + len(__file__)\ndef g():\n    return 20",
    "helper.txt": "data",
    "helper.yaml": "size: 30 # why",
    "lazy.py": "X = 40",
    "whole.py": "Y = 50",
    "deep/__init__.py": "",
    "deep/names.py": "class Sizes:\n    N = 60",
    "deep/names.txt": "never read",
}


@pytest.fixture
def digest(tmp_path):
    def digest(name="step.py", old="", new=""):
        assert old in SOURCES[name]
        for file, text in (SOURCES | {name: SOURCES[name].replace(old, new)}).items():
            (tmp_path / "kit" / file).parent.mkdir(exist_ok=True)
            (tmp_path / "kit" / file).write_text(text)
        stats = StatCache(tmp_path / "cache.json")
        return fingerprint.Fingerprints(stats, tmp_path / "kit").of("step:run")

    return digest


@pytest.mark.parametrize(
    "change",
    [
        ("step.py", "not item", "item"),
        ("step.py", "ValueError", "KeyError"),
        ("step.py", '"kept"', '"other"'),
        ("step.py", "track(items", "track(items[1:]"),
        ("helper.py", "10", "11"),
        ("helper.py", "setup(1)", "setup(2)"),
        ("helper.txt", "data", "other"),
        ("helper.yaml", "30", "31"),
        ("lazy.py", "40", "41"),
        ("whole.py", "50", "51"),
        ("deep/names.py", "60", "61"),
    ],
)
def test_whatever_a_step_can_reach_counts(digest, change):
    assert digest() != digest(*change)


@pytest.mark.parametrize(
    "change",
    [
        *(("step.py", old, "Other") for old in ("Doc.", "Try again.", "Counting", "One item")),
        *(("step.py", old, "Other") for old in ("is empty", "so good", "unused")),
        ("step.py", "import numpy", "import numpy  # a remark\nimport scipy"),
        ("helper.py", "20", "21"),
        ("helper.yaml", "why", "because"),
        ("deep/names.txt", "never", "not"),
        ("__init__.py", "1", "2"),
    ],
)
def test_wording_and_what_it_cannot_reach_do_not(digest, change):
    assert digest() == digest(*change)


def test_a_library_counts_by_its_version(digest, monkeypatch):
    before = digest()
    monkeypatch.setattr(fingerprint.metadata, "version", lambda name: f"{name} 99")
    assert digest() != before
