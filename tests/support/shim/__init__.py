"""Two GPUs that are really the CPU: `pytest --device cuda --shim`, or `--device hip --shim`.

The product's own drivers run unchanged, but for the call of NVRTC. Under them lie a libcuda, which the real
cuda-bindings loads, or a HIP runtime and hiprtc. Above them are just enough of CuPy and of torch's GPU side.
These last as long as the process, so a run has the shim from its start or not at all.
"""

from . import cuda, cudnn, hip, owners
from .machine import Machine

machine = None


def install(family, folder):
    """`folder` takes compiled files."""
    global machine
    machine = Machine(folder)
    extension = {"cuda": cuda.install, "hip": hip.install}[family](machine)
    owners.install_cupy(machine, family, extension)
    if family == "cuda":
        cudnn.install(machine)


def install_torch(family, monkeypatch):
    """Most tests want the real torch as their oracle, so this is for those that ask."""
    owners.install_torch(machine, family, monkeypatch)
