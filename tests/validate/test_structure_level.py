"""Each structure check fails when its fault is planted."""

import json
import shutil

import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from npu_assets.base.errors import BuildError
from npu_assets.bundle.manifest import find_file_faults, read_manifest, write_manifest
from npu_assets.cli import main
from npu_assets.qnn import binary_checks
from npu_assets.runtimes import structure
from npu_assets.validate.structure_level import run_structure_checks

WRAPPER = "token_2_of_3_qnn_ctx.onnx"


@pytest.fixture(scope="module")
def read_once(built):
    folder = built / "assets/toy"
    return binary_checks.read_back(folder, sorted(path.name for path in folder.glob("*.bin")))


@pytest.fixture
def bundle(built, tmp_path):
    return shutil.copytree(built / "assets/toy", tmp_path / "moved")


@pytest.fixture
def read_back(read_once, monkeypatch):
    """The binaries' metadata, to plant faults in, where a test leaves their bytes alone."""
    found = dict(read_once)
    monkeypatch.setattr(structure, "read_back", lambda *_: found)
    return found


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def failures(bundle, **limits):
    """What fails once the manifest vouches for the files as they are."""
    write_manifest(bundle, read_manifest(bundle))
    return {
        c.name: c.detail for c in run_structure_checks(bundle, **limits) if c.status == "failed"
    }


def test_a_moved_bundle_verifies(bundle, capsys):
    assert main(["verify", str(bundle)]) == 0
    assert {line.split()[0] for line in capsys.readouterr().out.splitlines()} == {"passed"}


def test_a_release_archive_verifies(built, capsys):
    assert main(["verify", str(built / "dist/toy.tar")]) == 0
    assert {line.split()[0] for line in capsys.readouterr().out.splitlines()} == {"passed"}


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("tokenizer.json", lambda path: path.unlink(), "tokenizer.json is missing"),
        ("part2_of_3.bin", lambda path: path.write_bytes(b"short"), "part2_of_3.bin has 5 bytes"),
        (WRAPPER, lambda path: path.write_bytes(path.read_bytes()[::-1]), f"{WRAPPER} has changed"),
        ("extra.txt", lambda path: path.touch(), "extra.txt is not in the manifest"),
        ("manifest.json", lambda path: path.unlink(), "has no manifest.json"),
        ("manifest.json", lambda path: path.write_text('{"format_version": 99}'), "Upgrade"),
    ],
)
def test_verify_names_the_file_and_the_fault(bundle, capsys, name, damage, words):
    damage(bundle / name)
    assert main(["verify", str(bundle)]) == 1
    assert words in capsys.readouterr().err


def test_a_truncated_binary_is_a_message(bundle):
    binary = bundle / "part1_of_3.bin"
    binary.write_bytes(binary.read_bytes()[:3000])
    assert "part1_of_3.bin is not a whole QNN context binary" in failures(bundle)["contents"]


@pytest.mark.parametrize(
    ("check", "change", "words"),
    [
        ("chip", lambda m: m["chip"].update(name="8-gen-3", soc_model=57, hexagon=75), "x-elite"),
        ("binaries", lambda m: m.update(qairt_build="v2.45.0.1"), "not by v2.45.0.1"),
        ("compile_options", lambda m: m["settings"].update(vtcm_mb=4), "vtcm_mb 8, not 4"),
        ("compile_options", lambda m: m["settings"].update(optimization_level=2), "3, not 2"),
        ("memory", lambda m: m["chip"].update(vtcm_mb=2), "needs 8 MB of VTCM"),
    ],
)
def test_binaries_are_held_to_the_manifest(bundle, read_back, check, change, words):
    edit_json(bundle / "manifest.json", change)
    found = failures(bundle)
    assert found.keys() - {"genie_graphs"} == {check} and words in found[check]


def test_a_manifest_without_vtcm_is_held_to_the_chip_table(bundle, read_back):
    edit_json(bundle / "manifest.json", lambda m: m["chip"].update(name="rb3-gen2", vtcm_mb=None))
    assert "needs 8 MB of VTCM; rb3-gen2 has 2" in failures(bundle)["memory"]


def test_io_buffers_are_reported_apart_from_ram(bundle, read_back):
    def memory(binaries):
        return binary_checks.check_memory(bundle, read_manifest(bundle), binaries, 0, 100)

    before, binary = memory(read_back), read_back["part2_of_3.bin"]
    declared = [graph.io_tensor_bytes for each in read_back.values() for graph in each.graphs]
    assert before.status == "passed" and before.metrics["io_bytes"] == sum(declared) > 0
    graphs = [graph.model_copy(update={"io_tensor_bytes": 2 * 10**9}) for graph in binary.graphs]
    large = read_back | {"part2_of_3.bin": binary.model_copy(update={"graphs": graphs})}
    after = memory(large)
    assert after.metrics["total_bytes"] == before.metrics["total_bytes"]
    assert after.status == "warning" and "part2_of_3.bin counts as 4.0 GB" in after.detail

    manifest = bundle / "manifest.json"
    edit_json(manifest, lambda m: m["settings"]["runtime"].update(htp_reused_io_limit_mb=500))
    assert memory(large).status == "warning"
    edit_json(manifest, lambda m: m["model"].update(runtimes=["genai"]))
    assert memory(large).status == "passed"


def test_a_memory_budget_is_kept(bundle, read_back):
    assert not failures(bundle, max_memory_mb=2)
    with (bundle / "part2_of_3.bin").open("ab") as file:
        file.write(bytes(2_000_000))
    assert "over validation.max_memory_mb" in failures(bundle, max_memory_mb=2)["memory"]


@pytest.mark.parametrize("name", ["past_key_1_out", "attention_mask", "hidden_1"])
def test_a_changed_scale_breaks_a_link(bundle, read_back, name):
    binary = read_back["part2_of_3.bin"]
    graph = binary.graphs[0]

    def doubled(tensors):
        return tuple(
            t.model_copy(update={"scale": 2 * t.scale}) if t.name == name else t for t in tensors
        )

    sides = {"inputs": doubled(graph.inputs), "outputs": doubled(graph.outputs)}
    graphs = (graph.model_copy(update=sides), *binary.graphs[1:])
    read_back["part2_of_3.bin"] = binary.model_copy(update={"graphs": graphs})
    found = failures(bundle)
    assert name in found["links"] and "its JSON describes" in found["binaries"]


def context_node(model):
    return next(node for node in model.graph.node if node.op_type == "EPContext")


def absolute_path(model):
    attribute = next(a for a in context_node(model).attribute if a.name == "ep_cache_context")
    attribute.s = b"/somewhere/" + attribute.s


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (absolute_path, "not the bare name"),
        (lambda model: setattr(context_node(model), "name", "other"), "does not hold"),
        (lambda model: context_node(model).input.reverse(), "in their order"),
        (lambda model: setattr(model.opset_import[0], "version", 99), "does not load"),
        (lambda model: model.graph.node.pop(0), "no valid ONNX model"),
    ],
)
def test_a_faulty_wrapper_is_named(bundle, read_back, change, words):
    model = onnx.load(bundle / WRAPPER)
    change(model)
    onnx.save(model, bundle / WRAPPER)
    found = failures(bundle)["wrappers"]
    assert WRAPPER in found and words in found


def sort_pipeline(config):
    pipeline = config["model"]["decoder"]["pipeline"]
    pipeline[0] = dict(sorted(pipeline[0].items()))


@pytest.mark.parametrize(
    ("check", "file", "change", "words"),
    [
        ("wrappers", "genai_config", sort_pipeline, "order"),
        ("chat_template", "genai_config", lambda c: c["model"].update(eos_token_id=[7]), "EOS"),
        ("chat_template", "tokenizer_config", lambda c: c.update(chat_template="hi"), "drops"),
        (
            "chat_template",
            "tokenizer_config",
            lambda c: c.update(chat_template="{{ messages[0].content.casefold_it() }}"),
            "cannot render",
        ),
    ],
)
def test_a_faulty_config_is_named(bundle, read_back, check, file, change, words):
    edit_json(bundle / f"{file}.json", change)
    assert words in failures(bundle)[check]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda tree: (
        st.lists(tree, max_size=2) | st.dictionaries(st.text(max_size=6), tree, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_a_damaged_manifest_is_read_or_refused(built, bundle, data):
    document = block = json.loads((built / "assets/toy/manifest.json").read_text())
    key = data.draw(st.sampled_from(list(block)))
    while isinstance(block[key], dict) and block[key] and data.draw(st.booleans()):
        block = block[key]
        key = data.draw(st.sampled_from(list(block)))
    block[key] = data.draw(JSON)
    text = json.dumps(document)
    (bundle / "manifest.json").write_text(text[: data.draw(st.just(None) | st.integers(0, 2000))])
    try:
        manifest = read_manifest(bundle)
    except BuildError as error:
        assert "manifest.json" in str(error)
    else:
        intact = manifest.files == read_manifest(built / "assets/toy").files
        assert intact == (not find_file_faults(bundle, manifest))
