"""Plans and parsed models in the disk cache: a new process finds them, and never runs a stale one."""

import base64
import json
import os
import pickle
from dataclasses import replace

import numpy as np
import onnx
import onnx.parser
import pytest
from common import run_python
from onnx import numpy_helper

import stridewise as sw
import stridewise.onnx
from stridewise import frontend, models
from stridewise.backends import cache
from stridewise.backends.cpu import isa
from stridewise.cli import main
from stridewise.ir.dots import MIXED_INT8
from stridewise.runtime import encoding

NETWORK = """
<ir_version: 8, opset_import: ["": 17]>
network (float[1, 3, height, width] x) => (float[1, 8, ?, ?] y) {
    wide = Conv <pads = [1, 1, 1, 1]> (x, w)
    scaled = Mul (wide, scale)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (scaled)
    mean = GlobalAveragePool (pooled)
    gated = Mul (pooled, mean)
    y = Resize <mode = "linear"> (gated, "", scales)
}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """This test's plans. Kernels that the process has loaded are not written again."""
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def save(path, seed=0, factor=2.0, **options):
    model = onnx.parser.parse_model(NETWORK)
    w = np.random.default_rng(seed).standard_normal((8, 3, 3, 3), np.float32)
    arrays = {"w": w, "scale": np.float32(factor), "scales": np.float32([1, 1, 2, 2])}
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in arrays.items())
    onnx.save(model, path, **options)
    return path


def image(height=20, width=24):
    return {"x": np.random.default_rng(height).standard_normal((1, 3, height, width), np.float32)}


def counted(call, *arguments):
    """Its result, and how many plans it made."""
    with sw.profile() as profile:
        return call(*arguments), profile.plans


def run(source, **sizes):
    return counted(lambda: sw.onnx.load(source).run(None, image(**sizes))[0])


def anew(source, monkeypatch, **sizes):
    """The result with no cache."""
    with monkeypatch.context() as patch:
        patch.setattr(cache, "read", lambda *_: None)
        patch.setattr(cache, "write", lambda *_: None)
        y, plans = run(source, **sizes)
    assert plans == 1
    return y


def in_new_process(path, folder, before=""):
    """Its plans, whether it compiled, whether it imported what tracing needs, and its result's sum."""
    code = f"""
    import sys, stridewise.onnx
    {before}
    with sw.profile() as p:
        (y,) = sw.onnx.load({str(path)!r}).run(None, dict(x=np.ones((1, 3, 22, 30), "f4")))
    heavy = {{"onnx", "stridewise.onnx._operators", "stridewise.passes.pipeline", "stridewise.ops.pooling"}}
    heavy &= set(sys.modules)
    print(p.plans, p.kernels_compiled > 0, bool(heavy), y.sum().item().hex())
    """
    return run_python(code, STRIDEWISE_CACHE_DIR=folder).stdout.split()


@pytest.mark.cpu
def test_a_new_process_reads_no_graph_and_plans_nothing(tmp_path, folder):
    path = save(tmp_path / "model.onnx")
    *first, total = in_new_process(path, folder)
    assert first == ["1", "True", "True"]
    assert in_new_process(path, folder) == ["0", "False", "False", total]

    next(folder.glob("resample*.kernel")).unlink()
    assert in_new_process(path, folder) == ["1", "True", "True", total]
    assert in_new_process(path, folder) == ["0", "False", "False", total]

    other = (
        "from stridewise.backends import cache; cache.sources = lambda of, s=cache.sources: s(of)[not of:]"
    )
    assert in_new_process(path, folder, other) == ["1", "False", "True", total]


def test_a_stored_plan_serves_other_sizes_with_the_same_bits(tmp_path, monkeypatch):
    path = save(tmp_path / "model.onnx")
    assert run(path)[1] == 1
    for source in (path, path.read_bytes()):
        y, plans = run(source, height=22, width=26)
        assert (plans, y.tobytes()) == (0, anew(path, monkeypatch, height=22, width=26).tobytes())


@pytest.mark.parametrize("change", [{"seed": 1}, {"factor": 3.0}], ids=["weights", "scalar"])
@pytest.mark.parametrize("is_external", [False, True], ids=["inside", "external"])
def test_a_file_that_is_replaced_in_place_runs_with_its_new_values(
    tmp_path, monkeypatch, change, is_external
):
    options = {"save_as_external_data": is_external, "location": "weights", "size_threshold": 0}
    path = save(tmp_path / "model.onnx", **options)
    old, status = run(path)[0], path.stat()
    assert run(path)[1] == 0
    (tmp_path / "weights").unlink(missing_ok=True)
    os.utime(save(path, **change, **options), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    new, _ = run(path)
    assert new.tobytes() == anew(path, monkeypatch).tobytes() != old.tobytes()


def test_a_lower_size_limit_holds_for_a_stored_model(tmp_path):
    run(path := save(tmp_path / "model.onnx"))
    with pytest.raises(sw.onnx.ModelError, match="the limit is 10,000"):
        sw.onnx.load(path, size_limit=10_000).run(None, image())


def test_an_invalid_size_has_its_error_with_a_stored_plan(tmp_path):
    run(path := save(tmp_path / "model.onnx"))
    with pytest.raises(ValueError, match="MaxPool node"):
        run(path, height=1)


@pytest.mark.parametrize("harm", [lambda x: x.write_bytes(x.read_bytes()[:-1]), lambda x: x.chmod(0o666)])
def test_an_entry_in_doubt_is_made_again(tmp_path, folder, harm):
    y, _ = run(path := save(tmp_path / "model.onnx"))
    entries = list(folder.glob("*.plan"))
    assert len(entries) == 3  # The graph, its parts and the plan.
    for entry in entries:
        harm(entry)
    assert [(again.tobytes(), plans) for again, plans in (run(path), run(path))] == [
        (y.tobytes(), 1),
        (y.tobytes(), 0),
    ]


def test_plans_count_towards_the_limit_and_are_cleared(tmp_path, folder):
    run(save(tmp_path / "model.onnx"))
    assert cache.usage() == (len(files := list(folder.iterdir())), sum(x.stat().st_size for x in files))
    assert (cache.clear(), list(folder.iterdir())) == (len(files), [])


def test_no_weight_is_written_to_the_cache(tmp_path, folder):
    run(save(tmp_path / "model.onnx"))
    lines = [line for x in folder.glob("*.plan") for line in x.read_bytes()[32:].splitlines()]
    rows = [row for line in lines for row in json.loads(line)]
    held = b"".join(encoding.decode(json.dumps([row, ["tuple", [0]]])) for row in rows if row[0] == "bytes")
    w = np.random.default_rng(0).standard_normal((8, 3, 3, 3), np.float32)
    assert np.float32(2).tobytes() in held
    assert not any(value.tobytes() in held for value in (*w.flat, *(2 * w).flat))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_no_quantised_weight_is_written_to_the_cache(folder, dtype):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        layer (float[n, 12] x) => (float[n, 12] y) { wide = Cast <to = 1> (w) y = MatMul (x, wide) }""")
    w = np.random.default_rng(0).integers(0, 100, (12, 12), dtype)
    model.graph.initializer.append(numpy_helper.from_array(w, "w"))
    for plans in (1, 0):
        (y,), made = counted(sw.onnx.load(model.SerializeToString()).run, None, {"x": np.eye(12, dtype="f4")})
        assert (y.tolist(), made) == (w.tolist(), plans)
    assert not any(base64.b64encode(w.tobytes()) in entry.read_bytes() for entry in folder.glob("*.plan"))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("dtype", "precision", "plans"), [("f2", "float32", 0), ("i1", "float32", 1), ("f2", "bfloat16", 1)]
)
def test_other_dot_products_need_new_plans_only_for_narrow_types(monkeypatch, dtype, precision, plans):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        layer (float[4, 12] x) => (float[4, 12] y) { wide = Cast <to = 1> (w) y = MatMul (x, wide) }""")
    model.graph.initializer.append(numpy_helper.from_array(np.eye(12, dtype=dtype), "w"))
    for dots, wanted in (((), 1), ((MIXED_INT8,), plans)):
        target = replace(isa.current(), dots=dots)
        monkeypatch.setattr(isa, "current", lambda target=target: target)
        session = sw.onnx.load(model.SerializeToString(), precision=precision)
        assert counted(session.run, None, {"x": np.ones((4, 12), "f4")})[1] == wanted


def test_an_unpickled_session_stores_its_plans(tmp_path):
    data = pickle.dumps(sw.onnx.load(save(tmp_path / "model.onnx")))
    (first, made), (second, again) = (counted(pickle.loads(data).run, None, image()) for _ in range(2))
    assert (made, again, first[0].tobytes()) == (1, 0, second[0].tobytes())


@pytest.mark.large
def test_a_classifier_finds_its_plans_and_learns_from_them_which_sizes_vary():
    def call(side, classes=10):
        return counted(models.load("resnet18", "random", classes), np.ones((1, 3, side, side), np.float32))

    (first, made), (second, again) = call(64), call(64)
    assert (made, again, first.tobytes()) == (1, 0, second.tobytes())
    assert [call(72)[1], call(74)[1], call(64, classes=11)[1]] == [1, 0, 1]


def test_only_the_packages_own_names_are_written_or_looked_up():
    for foreign in (os.system, np.add, lambda: 0, object(), np.array([None])):
        with pytest.raises(encoding.UnencodableError):
            encoding.encode((1, foreign))
    for name in ("os:system", "eval", "stridewise.backends.cache:os.system"):
        with pytest.raises(LookupError, match=name):
            encoding.decode(json.dumps([["name", name], ["tuple", [0]]]))


def test_plain_data_comes_back_with_its_types_and_layout():
    shared, turned = object(), np.arange(6, dtype="f2").reshape(2, 3).T
    tree = {"é\ud800": (2, 2.0, True, -np.inf, 1 << 70, b"\0", np.int8(3)), 1: [slice(1), frozenset("ab")]}
    *plain, array, given = encoding.decode(encoding.encode([tree, turned, shared], [shared]), [shared])
    assert plain == [tree]
    assert list(map(type, plain[0]["é\ud800"])) == [int, float, bool, float, int, bytes, np.int8]
    assert (array.tolist(), array.strides, given) == (turned.tolist(), turned.strides, shared)


PAIR = """
<ir_version: 8, opset_import: ["": 17]>
pair (float[batch, n, 8] x, float[batch, n] mask) => (float[batch, n, n] y) {
    turned = Transpose <perm = [0, 2, 1]> (x)
    scores = MatMul (x, turned)
    axis = Constant <value_ints = [1]> ()
    row = Unsqueeze (mask, axis)
    masked = Add (scores, row)
    y = Softmax (masked)
}
"""


@pytest.mark.cpu
@pytest.mark.parametrize("mask", [[], ["--shape=mask=1:2,1:40"]], ids=["by its axes' names", "given"])
def test_a_warmed_range_plans_and_compiles_nothing(tmp_path, folder, mask):
    onnx.save(onnx.parser.parse_model(PAIR), path := tmp_path / "model.onnx")
    command = ["cache", "warm", str(path), "--shape=1:2,1:40,8", *mask]
    run_python(
        f"from stridewise.cli import main; raise SystemExit(main({command}))", STRIDEWISE_CACHE_DIR=folder
    )
    code = f"""
    import stridewise.onnx
    with sw.profile() as p:
        session = sw.onnx.load({str(path)!r})
        for shape in ((b, n) for n in range(40, 0, -1) for b in (2, 1)):
            (y,) = session.run(None, dict(x=np.ones((*shape, 8), "f4"), mask=np.zeros(shape, "f4")))
            assert np.allclose(y, 1 / shape[1])
    print(p.plans, p.kernels_compiled, p.kernels_loaded > 0)
    """
    assert run_python(code, STRIDEWISE_CACHE_DIR=folder).stdout == "0 0 True\n"
    assert len(list(folder.glob("*.plan"))) < 20


def test_warming_fails_if_a_plan_is_not_stored(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("stridewise.cli._warm.compile_for", str)
    monkeypatch.setattr("stridewise.runtime.plan_store._MOST_BYTES", 100)
    assert main(["cache", "warm", str(save(tmp_path / "model.onnx")), "--shape=1,3,20,24"]) == 1
    assert "no room for 1 plan" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ("1,3,9:8,8", "ends before it starts"),
        ("1,3,1:2:0,8", "not a positive"),
        ("1,3,1:999,1:999", "998,001"),
    ],
)
def test_a_bad_range_is_refused(shape, cause, capsys, monkeypatch):
    monkeypatch.setattr("stridewise.cli._warm.compile_for", str)
    with pytest.raises(SystemExit):
        raise SystemExit(main(["cache", "warm", "resnet18", f"--shape={shape}"]))
    assert cause in capsys.readouterr().err


POSITIONS = """
<ir_version: 8, opset_import: ["": 17]>
positions (float[tokens, 512] x) => (float[tokens, 768] y) {
    first = Constant <value = int64[1] {0}> ()
    length = Shape <end = 1> (x)
    used = Slice (table, first, length, first)
    placed = Add (x, used)
    y = MatMul (placed, w)
}
"""


def test_a_file_of_several_chunks_has_one_plan_up_to_its_last_position(tmp_path, rng):
    """Threads read the file and pack `w`."""
    model, path = onnx.parser.parse_model(POSITIONS), tmp_path / "model.onnx"
    table, w, x = (rng.standard_normal(shape, np.float32) for shape in ((48, 512), (512, 768), (48, 512)))
    model.graph.initializer.extend([numpy_helper.from_array(table, "table"), numpy_helper.from_array(w, "w")])
    onnx.save(model, path)
    for source, tokens, plans in ((path, 47, 1), (path, 48, 0), (path.read_bytes(), 46, 0)):
        (y,), made = counted(sw.onnx.load(source).run, None, {"x": x[:tokens]})
        np.testing.assert_allclose(y, (x + table)[:tokens] @ w, rtol=0, atol=1e-3)
        assert made == plans


def test_a_file_that_shrinks_while_it_is_read_raises(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(bytes(3 << 19))
    with path.open("rb") as file, pytest.raises(OSError, match="cut short"):
        frontend.read_with_digest(file, 3 << 20)
