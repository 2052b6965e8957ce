"""report.html, as a browser sees it."""

import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from npu_assets.base import files
from npu_assets.report import figures
from npu_assets.report.page import write_page
from npu_runner.scoring.tasks import judge_answers
from support.device_rig import AWKWARD, altered

MARKUP = f"{AWKWARD}</style><script>document.title='run'</script><img src=x>"
ROWS = [
    {"label": "burst", "tokens_per_s": 40.0, "first_token_s": 0.12, "temperature_c": None},
    {"label": MARKUP, "tokens_per_s": 10.0, "first_token_s": 0.5, "temperature_c": 51.5},
]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html[html.index("<body>") :])

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def device_check(name, status="passed", **metrics):
    check = {"name": f"laptop/{name}", "level": "device", "status": status, "detail": MARKUP}
    return check | {"metrics": metrics, "evidence": "device" if name == "replay" else None}


@pytest.fixture
def draw(built, tmp_path):
    """`draw(verdict, *more checks)`: the page of assets/plain, had those checks run too."""

    def page(verdict, *checks, bundle=built / "assets/plain", emulators=(), without=None):
        report = built.report("plain")
        report["checks"] = [check for check in report["checks"] if check["name"] != without]
        report |= {"verdict": verdict, "checks": [*report["checks"], *checks]}
        files.write_json(tmp_path / "validation.json", report)
        write_page(
            summary=tmp_path / "validation.json",
            bundle=bundle,
            layers=next((built / "build").glob("*/*/layers.json")).parent,
            transports={"laptop": "ssh"},
            emulators=list(emulators),
            output=tmp_path / "report.html",
        )
        return tmp_path / "report.html"

    return page


def rungs(path):
    tags = Page(path.read_text()).tags
    return [found["class"] for tag, found in tags if tag == "li" and "class" in found]


def test_the_published_page_holds_every_check_and_section(built):
    page = Page((built / "reports/toy/report.html").read_text())
    assert page.text.index("Verdict: emulated-recompile") < page.text.index("passed")
    report = built.report("toy")
    for check in report["checks"]:
        assert check["detail"] in page.text
    for words in ("Pipeline", "Size by file", "Memory by part", "Error by layer", "float model"):
        assert words in page.text
    assert report["manifest_sha256"] in page.text
    assert not any(found.keys() & {"src", "href"} for _, found in page.tags)


def test_an_emulator_never_lights_the_device_rung(draw):
    assert rungs(draw("device", device_check("replay"))) == ["passed"] * 4
    assert rungs(draw("emulated", device_check("load")))[3] == "partial"
    emulated = draw("emulated", device_check("replay"), emulators=["laptop"])
    assert rungs(emulated) == [*["passed"] * 3, "not_run"]
    assert rungs(draw("failed", device_check("load"), device_check("x", "failed")))[3] == "failed"


def task_check(right, float_right, count=20):
    """The twin's check of `count` tasks, of which it gets the first `right` right."""
    cases = [
        {"line": n, "prompt": f"Question {n}?", "contains": "yes", "digest": str(n)}
        | {"float": "yes" if n < float_right else "no"}
        for n in range(count)
    ]
    answers = ["yes" if n < right else f"{MARKUP} {n}." for n in range(count)]
    found = judge_answers(cases, answers, None)
    return found | {"level": "twin", "evidence": None}


@pytest.mark.parametrize(
    ("right", "float_right", "is_poor"),
    [(3, 3, True), (15, 15, True), (18, 20, True), (16, 16, False), (19, 20, False)],
)
def test_a_poor_task_score_leads_the_page_with_its_wrong_answers(draw, right, float_right, is_poor):
    html = draw("emulated", task_check(right, float_right)).read_text()
    top = Page(html[: html.index('<ol class="ladder">')]).text
    assert (f"Poor task score: {right} of 20 right" in top) == is_poor
    shown = [n for n in range(20) if f"{MARKUP} {n}." in top]
    assert shown == (list(range(right, 20)) if is_poor else [])


def test_each_kind_of_text_has_a_row(draw):
    row = {"positions": 200, "kl": 0.008, "max_kl": 0.02, "clipped": 0}
    kinds = {"Japanese": row, "a repeat": row | {"kl": 0.15, "clipped": 1234}}
    kinds["a sign"] = row | {"kl": 0.15, "stable_kl": 0.01}
    check = {"name": "text_kinds", "level": "twin", "status": "failed", "detail": ""}
    page = draw("failed", check | {"metrics": {"kinds": kinds}}, without="text_kinds")
    cells = " ".join(Page(page.read_text().replace("<td>", " <td>")).text.split())
    assert "Japanese 200 0.0080 0.0200 0 a repeat 200 0.150 0.0200 1,234 ✕ over" in cells
    assert "a sign 200 0.150 0.0200 0 ! warning" in cells


def test_speeds_are_drawn_to_scale(draw):
    html = draw("device", device_check("speed", speed=ROWS)).read_text()
    section = html[html.index('id="speed"') : html.index('id="answers"')]
    widths = [found["style"] for tag, found in Page(f"<body>{section}").tags if tag == "i"]
    assert widths == ["width:100.0%", "width:25.0%"]
    assert "51.5" in section
    assert "tokens/s on laptop, burst" in html


def test_a_model_of_another_kind_shows_its_providers_side_by_side(draw, built, tmp_path):
    with altered(built / "assets/plain", tmp_path / "bundle") as bundle:
        (bundle / "genai_config.json").unlink()
        image = {"name": "image", "dtype": "uint8", "shape": [1, 3]}
        model = {"compiled": {"inputs": [image]}, "offload": {"cpu_operators": {"TopK": 2}}}
        manifest = files.read_json(bundle / "manifest.json") | {"kind": "onnx", "model": model}
        files.write_json(bundle / "manifest.json", manifest)
    rows = [{"label": "QNN HTP", "latency_ms": 1.25}, {"label": "CPU", "latency_ms": 31.0}]
    text = Page(draw("device", device_check("speed", speed=rows), bundle=bundle).read_text()).text
    assert "Latency, ms. Less is faster." in " ".join(text.split())
    assert "image uint8 [1, 3]" in " ".join(text.split())
    assert "Left on the CPU 2 TopK" in " ".join(text.split())
    assert "QNN HTP 1.25 CPU 31.0" in " ".join(text.split())


def test_a_browser_shows_the_verdict_first_and_markup_as_text(draw, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    answers = device_check("answers", "failed", samples=[{"prompt": MARKUP, "reply": MARKUP}])
    path = draw("failed", answers, device_check("speed", speed=ROWS, sqnr_db={MARKUP: 3}))
    off = ("gpu", "quic", "background-networking", "component-update", "sync")
    command = [chromium, "--headless", "--no-first-run", *(f"--disable-{name}" for name in off)]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []
    command += [f"--user-data-dir={tmp_path / 'profile'}", "--window-size=1100,800", "--dump-dom"]
    command += [f"--screenshot={tmp_path / 'page.png'}", path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
    page = Page(dom)
    assert "<title>plain: failed</title>" in dom
    assert not {tag for tag, _ in page.tags} & {"script", "img"}
    assert page.text.count(MARKUP) >= 7
    with Image.open(tmp_path / "page.png") as picture:
        colours = picture.convert("RGB").crop((100, 0, 600, 140)).getcolors(1 << 20)
    assert sum(count for count, colour in colours if colour == (0xB4, 0x23, 0x18)) > 200


@given(st.lists(st.floats(-1e12, 1e12), min_size=1), st.none() | st.floats(0, 1e6))
def test_bars_stay_inside_their_chart(values, limit):
    chart = figures.Chart("", "", [figures.Bar("", [value], "") for value in values], limit=limit)
    assert all(0 <= chart.percent(value) <= 100 for value in values)


def test_numbers_read_well():
    values = (0, 0.00812, 31.894, 14485.9, None)
    assert list(map(figures.format_number, values)) == ["0", "0.0081", "31.9", "14,486", "n/a"]
    assert list(map(figures.format_size, (692_032, 3.21e9))) == ["692 kB", "3.21 GB"]
