"""`stridewise profile` and `stridewise bench` on ONNX files."""

import re
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from onnx_support import floats, model

from stridewise.cli import _bench, main

pytestmark = pytest.mark.cpu


@pytest.fixture
def path(rng, tmp_path):
    graph = """(float[N, 3, H, W] image, int64[N, 2] picks) => (float[] y, float[] picked) {
        y = Conv(image, w)  picked = Gather<axis = 1>(y, picks)
    }"""
    onnx.save(model(graph, w=floats(rng, 4, 3, 3, 3)), tmp_path / "m.onnx")
    return str(tmp_path / "m.onnx")


def test_profile(path, capsys):
    assert main(["profile", path, "--shape", "2,3,8,9", "--calls", "3"]) == 0
    out = capsys.readouterr().out
    assert out.startswith(f"{path}, image 2×3×8×9, picks 2×2, 3 calls")
    assert "conv 3×3" in out


def test_bench_times_every_peer_that_is_installed(path, capsys):
    assert main(["bench", path, "--shape", "picks=3,2", "--shape", "image=2,3,8,9", "--rounds", "1"]) == 0
    rows = re.findall(r"^(\w+) +[\d.]+ +[\d.]+ +(\de[-+]\d+)$", capsys.readouterr().out, re.MULTILINE)
    has_openvino = find_spec("openvino") and not find_spec("openvino_telemetry")
    assert [name for name, _ in rows] == ["stridewise", "onnxruntime", *["openvino"] * bool(has_openvino)]
    assert all(float(difference) < 1e-5 for _, difference in rows)


@pytest.mark.slow
def test_bench_leaves_out_a_peer_that_cannot_run_the_model(tmp_path, capsys, monkeypatch):
    onnx.save(model("(float[3] x) => (float[3] y) { y = Relu(x) }"), tmp_path / "m.onnx")
    monkeypatch.setattr(_bench, "_installed_peers", lambda: ["no_such_peer"])
    assert main(["bench", str(tmp_path / "m.onnx"), "--rounds", "1"]) == 0
    out, err = capsys.readouterr()
    assert "no_such_peer cannot run the model, and is left out" in err
    assert out.splitlines()[-1].startswith("stridewise")


@pytest.mark.parametrize("theirs", [[1, np.inf, 0.001], [1, np.inf, np.nan], [1, 5, 0], [1, np.inf]])
def test_bench_refuses_outputs_that_differ(theirs):
    ours = np.float32([1, np.inf, 0])
    assert _bench._difference("peer", [ours], [ours], is_bounded=True) == 0
    with pytest.raises(ValueError, match="peer's output"):
        _bench._difference("peer", [ours], [np.float32(theirs)], is_bounded=True)


@pytest.mark.parametrize("command", ["profile", "bench"])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["{}"], "open shape .* pass --shape image="),
        (["{}", "--shape", "picture=1,3,8,8"], "no input 'picture'"),
        (["{}", "--shape", "1,4,8,8"], r"has shape \(1, 4, 8, 8\)"),
        (["{}.absent.onnx"], "No such file"),
    ],
)
def test_user_errors_take_one_line(path, capsys, command, arguments, cause):
    assert main([command, *(argument.format(path) for argument in arguments)]) == 1
    assert re.fullmatch(rf"stridewise: error: .*{cause}.*\n", capsys.readouterr().err)
