"""Users' text in a model card, as a Markdown renderer shows it."""

from html import unescape
from xml.etree import ElementTree

import onnx
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from npu_assets.bundle.card import _format_cell, read_licence
from support.board_rig import CNN, Bench, write_cnn

MARKDOWN = MarkdownIt("commonmark").enable("table")


@given(st.text("a`|\\<>&*[]_#!-", min_size=1, max_size=10))
def test_any_text_stays_in_its_cell(text):
    page = MARKDOWN.render(f"| A | B |\n|---|---|\n| {_format_cell(text)} | end |\n")
    first, second = ElementTree.fromstring(page).iter("td")
    assert [child.tag for child in first] == ["code"] and second.text == "end"
    assert unescape(first[0].text).replace("\\", "") == unescape(text).replace("\\", "")


def test_a_tensors_name_stays_text(tmp_path):
    bench, name = Bench(tmp_path), "a|b`c\n<script>d</script>"
    write_cnn(bench / "net.onnx")
    model = onnx.load(bench / "net.onnx")
    model.graph.output[0].name = model.graph.node[-1].output[0] = name
    onnx.save(model, bench / "net.onnx")
    entry = {key: value for key, value in CNN.items() if key != "calibration"} | {"chip": "x-elite"}
    page = MARKDOWN.render((bench.bundle(entry) / "README.md").read_text())
    assert "<td><code>a|b`c\\n&lt;script&gt;d&lt;/script&gt;</code></td>" in page


def test_the_licence_is_read_from_a_card_as_windows_saves_it(tmp_path):
    (tmp_path / "README.md").write_bytes("---\r\nlicense: mit\r\n---\r\nÉté".encode("utf-16"))
    assert read_licence(tmp_path) == "mit"
