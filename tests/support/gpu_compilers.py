"""Compiles kernels for GPUs that need not be here, and finds those that spill.

    pytest --keep-kernels DIR && python tests/support/gpu_compilers.py DIR

does it for every kernel of the suite. Files that end in .cu go to NVRTC, and those in .hip to clang.
"""

import argparse
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from shim.machine import clang

from stridewise.backends.gpu.drivers import hip, nvrtc
from stridewise.lang.dialects import CUDA, HIP

NVIDIA, AMD = ("sm_80", "sm_90"), "gfx942"
BATCH = 40  # Kernels in one program.


def missing():
    """What must be installed first, if anything."""
    if not (find_spec("cuda") and find_spec("cudnn")):
        return "cuda-bindings or cuDNN's frontend is missing: on Linux, install the `test` extra"
    return None if clang() else "clang is missing: on Debian, install clang-19"


def nvidia_spills(texts, target, *options):
    """Bytes of local memory, which holds what spills, for each kernel that has any."""
    program = CUDA.preamble + "".join(text.removeprefix(CUDA.preamble) for text in texts)
    log = nvrtc.compile(program, target, "--ptxas-options=-v", *options).log
    pattern = r"properties for (\w+)\n.* (\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill"
    return _spilling(re.findall(pattern, log), texts)


def amd_assembly(texts, target=AMD):
    command = [clang(), "-x", "hip", f"--offload-arch={target}", *hip.OPTIONS]
    command += ["-nogpulib", "-nogpuinc", "--cuda-device-only", "-S", "-", "-o", "-"]
    done = subprocess.run(command, input=HIP.preamble + "".join(texts), text=True, capture_output=True)
    assert not done.returncode, done.stderr
    return done.stdout


def amd_spills(texts):
    pattern = r"\.name: +(\w+)\n +\.private_segment_fixed_size: (\d+)"
    return _spilling(re.findall(pattern, amd_assembly(texts)), texts)


def _spilling(reports, texts):
    assert len(reports) == len(texts), "the compiler did not report on every kernel"
    return {name: most for name, *sizes in reports if (most := max(map(int, sizes)))}


def spills(texts, target):
    """For any number of kernels, on all cores."""

    def some(start):
        batch = texts[start : start + BATCH]
        return amd_spills(batch) if target == AMD else nvidia_spills(batch, target)

    with ThreadPoolExecutor(int(os.environ.get("STRIDEWISE_NUM_THREADS") or os.cpu_count())) as pool:
        return {
            name: size
            for found in pool.map(some, range(0, len(texts), BATCH))
            for name, size in found.items()
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sample", type=int, default=1, help="take one in so many kernels")
    options, compiled, spilled = parser.parse_args(), 0, 0
    if missing():
        sys.exit(missing())
    for target, suffix in (*((target, "cu") for target in NVIDIA), (AMD, "hip")):
        texts = [path.read_text() for path in sorted(options.folder.glob(f"*.{suffix}"))[:: options.sample]]
        found = spills(texts, target)
        print(f"{target}: {len(texts)} kernels compile, and {len(found)} spill", found or "", flush=True)
        compiled, spilled = compiled + len(texts), spilled + len(found)
    sys.exit(bool(spilled) if compiled else f"{options.folder} holds no kernels")


if __name__ == "__main__":
    main()
