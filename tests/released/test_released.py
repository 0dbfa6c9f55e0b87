"""Holds this commit to every recorded release."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

import gatherops
import interface
import samples
import stored
from helpers import ROOT, needs_torch
from test_onnx import session_of

HERE = Path(__file__).parent


def each(pattern):
    paths = sorted(HERE.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}-{p.stem}")


def load(path):
    return torch.load(path, weights_only=False)


LOOKUPS = {f"gatherops::sparse_{name}" for name in ("gather", "global_pool", "scatter")}


def assert_runs_as_recorded(model, call):
    results, ops = stored.run(model, call["arguments"], call["keywords"])
    assert_close(results, call["results"], rtol=1e-4, atol=1e-5)
    assert ops
    # A stored input may bring its maps. A release's lookups may have been a map and a convolution.
    missing = {op for op in call["ops"] if "_map" not in op} - set(ops)
    assert missing <= ({"gatherops::sparse_conv"} if LOOKUPS & set(ops) else set())


@pytest.fixture(scope="module")
def current():
    return interface.describe(repeats=True)


@each("interface.json")
def test_the_interface_has_only_grown_but_for_what_the_changelog_names(path, current):
    declared = json.loads((HERE / "declared_breaks.json").read_text())
    released = json.loads(path.read_text())
    for part, changes in declared.items():
        for name, change in changes.items():
            assert change["changelog"] in (ROOT / "CHANGELOG.md").read_text()
            if change["is"] == "gone":
                released.get(part, {}).pop(name, None)
            elif released.get(part, {}).get(name) == change["was"]:
                released[part][name] = change["is"]
    assert interface.breaks(released, current) == []


ROPE, OP = "gatherops.rope", "gatherops::sparse_pool"
OPTIONS = "gatherops::sparse::KernelMapOptions"


@pytest.mark.parametrize(
    ("part", "name", "change", "is_break"),
    [
        ("python", ROPE, lambda p: [*p, "KEYWORD_ONLY more=1"], False),
        ("python", ROPE, lambda p: [*p, "KEYWORD_ONLY more"], True),
        ("python", ROPE, lambda p: [f"{p[0]}=None", *p[1:]], False),
        ("python", ROPE, lambda p: [*p[:-1], p[-1].removesuffix("=False")], True),
        ("python", ROPE, lambda p: [p[1], p[0], *p[2:]], True),
        ("python", ROPE, lambda p: [*p[:-1], p[-1].replace("False", "True")], True),
        ("ops", OP, lambda s: s.replace(") ->", ", int more=0) ->"), False),
        ("ops", OP, lambda s: s.replace(") ->", ", int more) ->"), True),
        ("ops", OP, lambda s: s.replace("maximum", "largest"), True),
        ("c++", OPTIONS, lambda fields: [*fields, "int more = 0"], False),
        ("c++", OPTIONS, lambda fields: ["int more = 0", *fields], True),
        ("c", "gatherops_rope_args", lambda fields: [*fields, "int64_t more"], False),
        ("c", "gatherops_rope_args", lambda fields: [fields[0], *fields[:0:-1]], True),
        ("c", "gatherops_tensor", lambda fields: [*fields, "int64_t more"], True),
        ("flags", "check", lambda flags: flags[1:], True),
        ("flags", "run", lambda flags: [x for x in flags if x != "-m"], True),
    ],
)
def test_planted_changes_are_judged_rightly(current, part, name, change, is_break):
    later = copy.deepcopy(current)
    later[part][name] = change(later[part][name])
    assert bool(interface.breaks(current, later)) == is_break
    del later[part][name]
    assert len(interface.breaks(current, later)) == 1


@each("state_*.pt")
def test_state_dicts_load_strictly(path):
    saved = torch.load(path, weights_only=True)
    build, tensor_class = stored.NETWORKS[path.stem.removeprefix("state_")]
    model = build().eval()
    model.load_state_dict(saved["state"], strict=True)
    assert_close(stored.run(model, [tensor_class(*saved["cloud"])], {})[0], saved["results"])


@each("pickled_*.pt")
def test_pickled_networks_and_their_inputs_run_and_train(path):
    saved = load(path)
    model = saved["model"]
    assert_runs_as_recorded(model, saved)
    stored.features_of(model(*saved["arguments"])).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@each("model_*.pt")
def test_pickled_models_and_tensors_run(path):
    saved = load(path)
    assert_runs_as_recorded(saved["model"], saved)


@each("references.json")
def test_pickled_functions_and_classes_are_todays(path):
    current = stored.public_objects()
    for name, text in json.loads(path.read_text()).items():
        if name.endswith(".__getattr__"):  # A module's hook, which no program holds.
            continue
        loaded = pickle.loads(text.encode())
        assert loaded is current[name] if name in current else loaded in current.values(), name


def test_each_ops_recorded_call_gives_its_results(tmp_path):
    stored.ops(tmp_path)  # As the next release will record them.
    for path in (tmp_path / "ops.pt", *HERE.glob("*/ops.pt")):
        for name, (inputs, results) in load(path).items():
            assert_close(samples.outcome(name, inputs), results, rtol=1e-4, atol=1e-5, msg=name)


def test_the_ops_that_only_stored_programs_call_still_write():
    q, positions, table = torch.randn(2, 3, 2, 8), torch.arange(3), gatherops.rope_table(3, 8)
    expected = torch.stack([q[0], gatherops.rope(q[1], None, positions, table)[0]])
    # Argument 0 is a view of argument 0, with three axes at an offset.
    layout = [0, 0, 3, q.stride(0), *q[1].shape, *q[1].stride(), *q.stride()]
    torch.ops.gatherops.rope_on_bases(q, None, positions, table, False, layout)
    assert q.equal(expected)
    caches = torch.zeros(2, 1, 3, 2, 8).unbind()
    torch.ops.gatherops.write_scaled_kv_cache(*q, *caches, positions, None, None, 2.0, 4.0)
    assert_close([caches[0][0], caches[1][0]], [q[0] / 2, q[1] / 4])


def test_new_pickles_of_the_public_api_name_no_private_module():
    for module in (gatherops, gatherops.sparse, gatherops.sparse.nn, gatherops.lidar):
        for name in module.__all__:
            assert "._" not in getattr(getattr(module, name), "__module__", ""), name


@each("patched_*.pt")
def test_pickled_patched_models_run_on_our_kernels(path):
    recorded = json.loads((path.parent / "versions.json").read_text())["transformers"]
    if recorded != transformers.__version__:
        try:
            stored.run(*load(path.with_name(path.name.replace("patched", "stock"))))
        except (AttributeError, ImportError, TypeError) as error:
            pytest.skip(f"this transformers cannot run its own pickle from {recorded}: {error}")
    saved = load(path)
    assert_runs_as_recorded(saved["model"], saved)


@each("exported.onnx")
def test_onnx_graphs_run(path):
    call = load(path.with_name("onnx_call.pt"))
    assert_close(session_of(path)(*call["arguments"]), call["results"], rtol=1e-4, atol=1e-5)


@needs_torch("2.10", "it cannot open the programs that later versions save")
@each("*.pt2")
def test_exported_programs_run(path, caplog):
    # torch 2.10 cannot format its own warning about example inputs of an unlisted class.
    caplog.set_level("ERROR", "torch._export.serde.serialize")
    call = load(path.with_name(f"{path.stem}_call.pt"))
    assert_runs_as_recorded(torch.export.load(path).module(), call)
