"""Calibration gives the same bytes on any kernels and threads, and resumes by layer."""

import json
import os
import platform
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from npu_assets.base.errors import BuildError
from npu_assets.quantize import quantizer
from npu_assets.quantize.arithmetic import pin_kernels
from support.llm_rig import quantize_toy, random_tokens
from support.projects import hashes
from support.toys import write_toy

# Wide enough for several tiles of work, and for BLAS's blocking to matter.
WIDE = {"hidden_size": 96, "intermediate_size": 640}
OLD_CPU = {"OPENBLAS_CORETYPE": "Nehalem", "NPY_DISABLE_CPU_FEATURES": "X86_V3"}
needs_avx2 = pytest.mark.skipif(
    platform.machine() != "x86_64" or "OPENBLAS_CORETYPE" not in pin_kernels(),
    reason="kernels are pinned only on x86-64 with AVX2",
)


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    folder = tmp_path_factory.mktemp("usual")
    toy = write_toy(folder / "toy", **WIDE)
    return toy, quantize_toy(toy, folder, "w4a16")


def test_threads_change_no_byte(usual, tmp_path):
    assert hashes(quantize_toy(usual[0], tmp_path, "w4a16", threads=3)) == hashes(usual[1])


@needs_avx2
def test_the_hosts_choice_of_kernels_changes_no_byte(usual, tmp_path, monkeypatch):
    for name, value in (OLD_CPU | {"OPENBLAS_NUM_THREADS": "2"}).items():
        monkeypatch.setenv(name, value)
    assert hashes(quantize_toy(usual[0], tmp_path / "pinned", "w4a16")) == hashes(usual[1])
    monkeypatch.setattr(quantizer, "pin_kernels", dict)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    assert hashes(quantize_toy(usual[0], tmp_path / "free", "w4a16")) != hashes(usual[1])


@needs_avx2
def test_the_libraries_still_obey_the_pin():
    script = (
        "import json, numpy, scipy.linalg, threadpoolctl;"
        "kernels = numpy.lib.introspect.opt_func_info('^exp$', 'float32')['exp']['ff'];"
        "print(json.dumps([kernels['current'], threadpoolctl.threadpool_info()]))"
    )
    variables = os.environ | OLD_CPU | pin_kernels()
    kernel, pools = json.loads(
        subprocess.check_output([sys.executable, "-c", script], env=variables)
    )
    assert kernel == "X86_V3"
    assert {(pool["architecture"], pool["num_threads"]) for pool in pools} == {("Haswell", 1)}


@pytest.mark.parametrize("threads", [1, 3])
def test_a_stopped_run_resumes_at_its_layer_and_gives_the_same_bytes(threads, tmp_path, capfd):
    """The last layer is read, and found faulty, when the one before it has been begun."""
    toy = write_toy(tmp_path / "toy", num_hidden_layers=4, dtype=np.float32)
    quantize = partial(quantize_toy, toy, threads=threads)
    whole = hashes(quantize(tmp_path / "whole"))
    path = toy / "model.safetensors"
    good, stamp, weights = path.read_bytes(), path.stat(), load_file(path)

    def restamp():
        os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))

    weights["model.layers.3.mlp.up_proj.weight"][0, 0] = np.nan
    save_file(weights, path, metadata={"format": "pt"})
    restamp()
    with pytest.raises(BuildError, match=r"layers\.3\.mlp\.up_proj.* holds NaN"):
        quantize(tmp_path / "stopped")
    path.write_bytes(good)
    restamp()
    assert hashes(quantize(tmp_path / "stopped")) == whole
    assert "resuming at layer 2" in capfd.readouterr().err


def test_the_summary_gives_each_layers_error_and_size(usual):
    layers = json.loads((usual[1] / "layers.json").read_text())["layers"]
    assert [layer["layer"] for layer in layers] == [0, 1]
    assert all(10 < layer["sqnr_db"] < 40 for layer in layers)
    assert 4 < np.mean([layer["bits_per_weight"] for layer in layers]) <= 5


@pytest.mark.parametrize(
    ("sequences", "message"),
    [([[5], []], "text is empty"), ([[384, *random_tokens(1, 9)[0]]], "outside the model's vocab")],
)
def test_unusable_tokens_are_refused(usual, sequences, message, tmp_path):
    with pytest.raises(BuildError, match=message):
        quantize_toy(usual[0], tmp_path, sequences=sequences)
