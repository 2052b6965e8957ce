import pytest

from npu_assets.base.versions import parse_release


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("2.50", (2, 50)),
        ("2.100.0rc1", (2, 100, 0)),
        ("3.11.2+", (3, 11, 2)),
        ("v2.45.0.260326154327_18342", (2, 45, 0)),
        ("latest", ()),
        ("", ()),
    ],
)
def test_the_leading_release_is_read_whatever_follows(text, numbers):
    assert parse_release(text) == numbers
