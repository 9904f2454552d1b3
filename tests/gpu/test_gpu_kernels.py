"""What a GPU's kernels have and a CPU's lack: aligned vectors, shuffles, and steps that share a launch.

Plans for an H100 are counted and compiled here. tests/support/gpu_features.py runs them, under the shim.
"""

import os
import re
import signal
import subprocess
import sys
import textwrap

import gpu_compilers
import h100
import numpy as np
import pytest
import warps
from common import ROOT
from devices import H100, require
from shim.machine import clang

import stridewise as sw
from benchmarks.operations import Convolution, depthwise
from stridewise.backends.gpu.drivers import nvrtc
from stridewise.lang.dialects import CUDA, HIP, OPENCL, opencl_shuffle_options

pytestmark = pytest.mark.cpu
require(gpu_compilers.missing())

# MobileNetV2's and ResNeXt's.
LAYERS = {
    "depthwise": depthwise((128, 144, 56, 56), 3, padding=1),
    "strided": depthwise((128, 96, 112, 112), 3, padding=1, stride=2),
    "last depthwise": depthwise((128, 960, 7, 7), 3, padding=1),
    "groups of 4": Convolution((128, 128, 56, 56), 128, 3, padding=1, groups=32),
    "groups of 32": Convolution((128, 1024, 7, 7), 1024, 3, padding=1, groups=32),
}


def convolutions(layer, channels_last=True):
    launches = [x for _, x in h100.row(LAYERS[layer], channels_last) if x.kernel.__name__ == "register_tile"]
    assert len(launches) == 3  # The result and its two gradients.
    return launches


def only_launch(fn, *arrays):
    ((_, launch),) = h100.launches(fn, *arrays)
    return launch


def ptx(launch):
    return nvrtc.compile(CUDA.preamble + launch.source(CUDA).text(), "compute_90").code.decode()


def llvm_of_opencl(launch, *options):
    command = [clang(), "-x", "cl", "-target", "spir64", "-O1", "-S", "-emit-llvm", *options, "-", "-o", "-"]
    text = OPENCL.preamble + launch.source(OPENCL).text()
    return subprocess.run(command, input=text, text=True, capture_output=True, check=True).stdout


@pytest.mark.parametrize("batch", [64, pytest.param(128, marks=pytest.mark.slow)])
def test_a_training_step_of_mobilenet_takes_under_600_launches(batch):
    assert len(h100.training_step("mobilenetv2_100", batch)) < 600


def joined_launches(properties):
    def many(xs):
        return [sum(xs[i : i + 12]).T + 1 for i in range(0, len(xs), 12)] + [-x for x in xs[:8]]

    arrays = [h100.blank((3, 4, 5, 6), channels_last=i % 2) for i in range(72)]
    return [x for _, x in h100.launches(many, arrays, properties=properties) if x.kernel.__name__ == "joined"]


def test_steps_are_joined_only_while_their_arguments_fit():
    launches = joined_launches(H100._replace(argument_bytes=1024))
    assert max(16 * len(x.arrays) + 8 * len(x.numbers) for x in launches) <= 1024


def test_joined_steps_do_not_far_outgrow_amds_scalar_registers():
    """A pointer and an offset take two registers each. With 172, clang reserves local memory for gfx942."""
    assert max(4 * len(x.arrays) + len(x.numbers) for x in joined_launches(H100)) < 172


@pytest.mark.parametrize("layer", LAYERS)
def test_with_channels_last_all_moves_by_16_bytes(layer):
    for launch in convolutions(layer):
        assert warps.wide_share(launch) == {"load": 1, "store": 1}


@pytest.mark.parametrize("layer", ["depthwise", "groups of 4"])
def test_with_channels_first_rows_move_by_16_bytes(layer, fixed_sizes):
    """Weights and the columns beside a tile are single floats."""
    launches = convolutions(layer, channels_last=False)
    assert all(warps.wide_share(launch)["load"] > 0.5 for launch in launches)
    assert [warps.wide_share(launch)["store"] for launch in launches if not launch.arguments.cuts] == [1, 1]


def test_strides_that_break_the_alignment_take_single_floats(fixed_sizes):
    for columns, share in ((64, 1), (65, 0)):
        launch = only_launch(sw.relu, h100.blank((64, columns))[:, :32])
        assert warps.wide_share(launch) == {"load": share, "store": share}


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["depthwise", "groups of 4"])
def test_the_compilers_keep_the_vectors(layer):
    launch = convolutions(layer)[0]
    code, assembly = ptx(launch), gpu_compilers.amd_assembly([launch.source(HIP).text()])
    loads = launch.source(CUDA).text().count("*(const Pack<float, 4> *)")
    assert len(re.findall(r"ld\.global\.nc\.v4\.[fb]32", code)) == loads > 16
    assert re.search(r"st\.global\.v4\.[fb]32", code)
    assert assembly.count("global_load_dwordx4") >= loads


def test_what_a_kernel_writes_is_not_read_through_the_read_only_cache():
    launches = h100.launches(lambda x, i: sw.scatter(x, i, 7), h100.blank((20, 4)), np.zeros(20, np.int64))
    (code,) = (ptx(launch) for _, launch in launches if launch.kernel.__name__ == "scatter")
    assert set(re.findall(r"ld\.global(\.nc)?\.[fb]32", code)) == {"", ".nc"}  # The totals, and the terms.


def test_reductions_shuffle_where_the_device_can():
    launch = only_launch(lambda x: x.sum(1), h100.blank((9, 300)))
    assert "shfl.sync.bfly" in ptx(launch)
    for target in (gpu_compilers.AMD, "gfx1100"):
        assert "ds_bpermute_b32" in gpu_compilers.amd_assembly([launch.source(HIP).text()], target)
    for extensions, version, function in [
        ("cl_khr_fp64 cl_khr_subgroup_shuffle", "OpenCL 3.0 ", "sub_group_shuffle_xor"),
        ("cl_khr_subgroup_shuffle", "OpenCL 2.1 ", "sub_group_shuffle_xor"),
        ("cl_intel_subgroups", "OpenCL 1.2 ", "intel_sub_group_shuffle_xor"),
        ("cl_khr_subgroups", "OpenCL 3.0 ", None),
    ]:
        options = "-cl-no-stdinc", "-include", "opencl-c.h", *opencl_shuffle_options(extensions, version)
        called = re.findall(r"@_Z\d+(\w*shuffle_xor)", llvm_of_opencl(launch, *options))
        assert set(called) == ({function} if function else set())


def test_opencl_fuses_only_where_a_kernel_asks():
    def operations(fn):
        launch = only_launch(fn, *[h100.blank((4, 9)), h100.blank((9, 9))])
        return set(re.findall(r"\bfmul\b|\bfadd\b|fmuladd|contract", llvm_of_opencl(launch, "-O2")))

    assert operations(lambda a, b: a * b[:4] + b[4:8]) == {"fmul", "fadd"}
    assert operations(sw.matmul) == {"fmuladd"}
    assert re.findall(r"FP_CONTRACT (\w+)", OPENCL.preamble)[-1] == "OFF"


@pytest.mark.parametrize(
    ("family", "wavefront", "features"),
    [("cuda", 32, "vectors shuffles joins"), ("hip", 64, "shuffles"), ("hip", 32, "shuffles")],
)
@pytest.mark.subprocess
def test_the_shim_runs_them_as_the_reference_does(family, wavefront, features, tmp_path):
    command = [sys.executable, "gpu_features.py", tmp_path, family, str(wavefront), *features.split()]
    done = subprocess.run(command, cwd=ROOT / "tests/support", capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.split() == features.split()


@pytest.mark.subprocess
def test_a_misaligned_vector_fails_under_the_shim(tmp_path):
    code = f"""
    import runpy, sys
    from stridewise.lang.dialects import CUDA

    CUDA.operations["address"] = "0"
    sys.path.insert(0, {str(ROOT / "tests/support")!r})
    sys.argv[1:] = {str(tmp_path)!r}, "cuda", "32", "vectors"
    runpy.run_module("gpu_features", run_name="__main__")
    """
    environment = os.environ | {"STRIDEWISE_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], env=environment, cwd=tmp_path)
    assert -done.returncode in (signal.SIGILL, signal.SIGTRAP)
