from npu_assets.base.tables import format_table


def test_columns_are_aligned_and_lines_end_in_no_space():
    rows = [["", "first", "b"], ["  Size, MB", "1", "1,024"], ["Speed", "22", ""]]
    assert format_table(rows).splitlines() == [
        "            first      b",
        "  Size, MB      1  1,024",
        "Speed          22",
    ]


def test_text_is_neither_markup_nor_wrapped(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    row = ["[red]a[/b] :smile:", "word " * 100 + "end", "http://a.b 12"]
    assert format_table([row], left=3) == "  ".join(row)
