import pytest

from npu_assets.base.errors import BuildError
from npu_assets.base.seal import hash_files, write_seal
from npu_assets.bundle.publish import gate
from npu_assets.bundle.results import judge, read_report, skip, summarize, write_checks

TWIN = judge("quality", "twin", [], "fine", evidence="twin")
EMULATED = judge("agreement", "emulator", [], "fine", evidence="emulated")
SKIPPED = skip("agreement", "emulator", "off").model_copy(update={"evidence": "emulated"})
BROKEN = judge("links", "structure", ["A scale differs."], "")


@pytest.mark.parametrize(
    ("checks", "require", "verdict"),
    [
        ([], "structure-only", "structure-only"),
        ([EMULATED, TWIN], "twin", "emulated"),
        ([TWIN, SKIPPED], "twin", "twin"),
        ([TWIN, SKIPPED], "emulated-recompile", "failed"),
        ([EMULATED], "device", "failed"),
        ([EMULATED, BROKEN], "structure-only", "failed"),
    ],
)
def test_the_verdict_is_the_strongest_evidence_and_gates(
    tmp_path, monkeypatch, checks, require, verdict
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "manifest.json").touch()
    results, report, passed = (tmp_path / name for name in ("results", "report", "passed"))
    write_checks(results, checks)
    summarize(bundle=tmp_path, results=[results], skipped={}, require=require, output=report)
    assert read_report(report).verdict == verdict
    write_seal(report, hash_files(report))
    if verdict == "failed":
        with pytest.raises(BuildError, match=r"A scale differs|validation\.require"):
            gate(results=[report], name="m", reports=["r.json"], output=passed)
    else:
        gate(results=[report], name="m", reports=["r.json"], output=passed)
    assert passed.exists() == (verdict != "failed")
