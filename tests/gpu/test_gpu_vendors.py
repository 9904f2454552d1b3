"""CUDA and HIP with no GPU: the real compilers, the drivers over the shim, and what is missing."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import devices
import gpu_compilers
import h100
import ml_dtypes
import numpy as np
import pytest
from common import ROOT, run_python
from recurrent_layers import CELLS, layer

import stridewise as sw
from stridewise.backends.gpu.drivers import nvrtc, transfers
from stridewise.errors import DeviceError
from stridewise.lang.dialects import CUDA, HIP

pytestmark = pytest.mark.cpu
devices.require(gpu_compilers.missing())

KINDS = {
    "direct",
    "register_tile",
    "joined",
    "tiled",
    "elementwise",
    "transposing",
    "pad",
    "reduce",
    "resample",
    "gather",
    "scatter",
    "sample",
    "recurrence",
    "trellis",
    "softmax_statistics",
    "weighted_sum",
    "scan",
    "merge",
}


def every_kind(x, w, depthwise, indices, grid, half, double, huge):
    return (
        sw.conv(x, w, padding=1, activation="gelu"),
        sw.conv(x, depthwise, groups=16, dilation=2, activation="silu"),
        sw.max_pool(x, 3, return_indices=True),
        sw.pad(x, [(0, 0), (0, 0), (1, 2), (2, 1)], "reflect"),
        sw.take(x, indices, 1),
        x[0, 0, :2] @ x[0, 1],
        sw.scatter(x, indices, 5, axis=1, reduce="max"),
        sw.grid_sample(x, grid),
        sw.dropout(half + half.T, 0.5, seed=1).astype(ml_dtypes.bfloat16),
        sw.logsumexp(np.sqrt(double)),
        huge.sum(axis=0),
        sw.grad(sw.ctc_loss)(x[0], indices[:, None], indices, indices),
        sw.grad(lambda q: sw.scaled_dot_product_attention(q, q, q).sum())(double[None, :, :64]),
        x.cumsum(2),
        np.argsort(double[0, :4]),
        [layer(cell, 300)(x.reshape(-1, 2, 4)) for cell in CELLS.values()],
    )


@functools.cache
def sample():
    x, huge = (
        h100.blank((2, 16, 16, 16)),
        np.lib.stride_tricks.as_strided(np.float32([0]), (3, 9), (1 << 33, 4)),
    )
    shapes = {
        (16, 16, 3, 3): "f4",
        (16, 1, 3, 3): "f4",
        (16,): "i8",
        (2, 4, 4, 2): "f4",
        (40, 40): "f2",
        (9, 70): "f8",
    }
    arrays = (np.empty(shape, dtype) for shape, dtype in shapes.items())
    launches = [launch for _, launch in h100.launches(every_kind, x, *arrays, huge)]
    assert {name for launch in launches for name in h100.kernel_names(launch)} >= KINDS
    assert {launch.index.bits for launch in launches} == {32, 64}
    return launches


def texts(launches, dialect):
    return list({launch.source(dialect).text(): None for launch in launches})


@pytest.mark.parametrize("target", [*gpu_compilers.NVIDIA, gpu_compilers.AMD])
def test_each_kind_of_kernel_compiles_without_spills(target):
    dialect = HIP if target == gpu_compilers.AMD else CUDA
    assert gpu_compilers.spills([*texts(sample(), dialect), transfers.source(dialect).text()], target) == {}


def test_clang_reports_a_spill():
    head = HIP.kernel.format(group=64, name="indexed")
    body = "(int *p) { volatile int own[999]; own[p[0]] = 1; p[1] = own[p[2]]; }"
    assert gpu_compilers.spills([head + body], gpu_compilers.AMD)


def arithmetic(fn, dialect):
    return texts([launch for _, launch in h100.launches(fn, *[h100.blank((9, 9))] * 3)], dialect)


def test_nvrtc_rounds_as_the_cpu_does():
    (text,) = arithmetic(lambda a, b, c: np.sqrt(a * b + c) / c, CUDA)
    ptx = nvrtc.compile(CUDA.preamble + text, "compute_90").code.decode()
    assert set(re.findall(r"\b(?:add|mul|fma|div|sqrt)\S*\.f32", ptx)) == {
        f"{operation}.rn.f32" for operation in ("add", "mul", "div", "sqrt")
    }


def test_clang_rounds_as_the_cpu_does():
    assembly = gpu_compilers.amd_assembly(arithmetic(lambda a, b, c: a * b + c, HIP))
    assert set(re.findall(r"v_(\w+?)_f32", assembly)) == {"mul", "add"}
    assert ".amdhsa_float_denorm_mode_32 3" in assembly  # Kept, both in and out.
    assert "v_div_fixup_f32" in gpu_compilers.amd_assembly(arithmetic(lambda a, b, c: a / b, HIP))


def test_nvrtc_serves_newer_gpus_and_says_what_it_cannot_do():
    assert nvrtc.target_for("sm_90") == "sm_90"
    assert nvrtc.target_for("sm_990").startswith("compute_")
    with pytest.raises(DeviceError, match="this GPU is sm_30: install"):
        nvrtc.target_for("sm_30")
    with pytest.raises(DeviceError, match=r'(?s)could not compile.*"nonsense" is undefined'):
        nvrtc.compile("__global__ void f() { nonsense; }", "sm_90")


def test_what_is_missing_is_named():
    code = """
    import sys
    from stridewise.backends.gpu.drivers import hip
    from stridewise.graph.devices import why_not

    hip._DRIVER_FILES = ()
    sys.modules |= dict.fromkeys(["cuda.bindings.driver", "cupy", "torch"])
    print(why_not("cuda"), why_not("hip"), sep="\\n")
    hip.started = lambda: None
    del sys.modules["cuda.bindings.driver"]
    print(why_not("cuda"), why_not("hip"), sw.relu(np.float32([-1, 2])), sep="\\n")
    """
    lines = run_python(code, CUDA_VISIBLE_DEVICES="").stdout.splitlines()
    wanted = [
        "cuda-bindings .* `cuda` extra",
        "install ROCm",
        "NVIDIA's driver",
        "CuPy or torch .* `rocm` extra",
    ]
    assert len(lines) == 5
    for line, pattern in zip(lines, [*wanted, r"\[0. 2.\]"]):
        assert re.search(pattern, line)


@pytest.mark.parametrize(
    ("family", "chosen"),
    [
        ("cuda", ""),
        pytest.param("hip", "not torch_gets_gradients and not test_torch_gpu", marks=pytest.mark.slow),
    ],
)
@pytest.mark.subprocess
def test_the_drivers_pass_their_tests_over_the_shim(family, chosen):
    tests = [
        Path(__file__).with_name(f"test_{name}.py") for name in ("streams", "replay", "cudnn", "torch_gpu")
    ]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, "-k", chosen]
    done = subprocess.run(
        [*command, "--device", family, "--shim"], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout


@pytest.mark.subprocess
def test_the_shim_has_real_barriers(tmp_path):
    """Without its barriers a kernel is wrong, and one that only some items reach is refused."""
    code = f"""
    import sys
    sys.path.insert(0, {str(ROOT / "tests/support")!r})
    import shim
    from stridewise.lang.dialects import CUDA

    shim.install("cuda", {str(tmp_path)!r})
    barriers = ["__syncthreads()", "", "if (threadIdx.x) __syncthreads()"]
    for CUDA.operations["barrier"], dtype in zip(barriers, ["int32", "float32", "float64"]):
        x = sw.to_device(np.ones(2048, dtype), "cuda")
        try:
            print(sw.to_numpy(sw.compile(lambda x: x.sum())(x)) == 2048)
        except ValueError as error:
            print(error)
    """
    right, without, divergent = run_python(code, STRIDEWISE_CACHE_DIR=tmp_path / "cache").stdout.splitlines()
    assert (right, without) == ("True", "False")
    assert divergent.endswith("CUDA_ERROR_LAUNCH_FAILED")


@pytest.mark.subprocess
def test_the_gpu_checks_fail_with_no_gpu_and_say_why(tmp_path):
    hidden = dict.fromkeys(["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"], "")
    variables = os.environ | hidden | {"PYTHON": sys.executable}
    done = subprocess.run([ROOT / ".ci/gpu", tmp_path], env=variables, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.search(r"no GPU.*\n.*cuda: .*NVIDIA's driver.*\n.*hip: .*ROCm", done.stderr)


@pytest.mark.slow
def test_the_hosts_benchmark_finds_one_graph_in_a_warm_step(tmp_path):
    command = [
        sys.executable,
        "-m",
        "benchmarks",
        "gpu_host",
        "--filter",
        "relu|training",
        "--seconds",
        "0.1",
    ]
    subprocess.run([*command, "--json", tmp_path / "report.json"], cwd=ROOT, check=True, capture_output=True)
    relu, step = json.loads((tmp_path / "report.json").read_text())["figures"].values()
    assert (relu["launches, warm call"], relu["graphs, warm call"]) == (1, 0)
    assert step["graphs, warm call"] > 0.9


def gpu_benchmark(cases, contenders, report):
    command = [sys.executable, "-m", "benchmarks", "gpu", "--device", "cpu", "--filter", cases]
    command += ["--batch", "2", "--rounds", "1", "--seconds", "0.001", "--json", report]
    command += ["--megabytes", "0", "--contenders", contenders]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(report.read_text())


@pytest.mark.subprocess
def test_the_gpu_benchmark_times_a_case(tmp_path):
    data = gpu_benchmark("average pool 3, first, forward", "stridewise,pytorch", tmp_path / "report.json")
    assert [case["ratio"] > 0 for case in data["cases"]] == [True]


@pytest.mark.slow
def test_the_gpu_benchmark_runs_with_the_cpu_in_its_place(tmp_path):
    cases = "3x3 to 3, last|average pool 3, first|training: mob|first result"
    data = gpu_benchmark(cases, "stridewise,pytorch,pytorch-tf32", tmp_path / "report.json")
    assert [case["ratio"] >= case["ratio_with_tf32"] > 0 for case in data["cases"]] == [True] * 5
    assert [{"stridewise", "pytorch"} <= set(figure) for figure in data["figures"].values()] == [True] * 3
