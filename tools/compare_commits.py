"""Shows whether two commits make the same plans and generate the same code.

    python tools/compare_commits.py OLD [NEW]

NEW is the working tree by default. Each side plans the same work for the CPU and for an H100, and runs none
of it. Compared are each kernel's text, in LLVM IR and in the three GPU dialects, its run-time arguments and
its tasks, and each plan's arena and constants. Names are not: a kernel's own, a step's or a module's. So a
pure refactoring shows no difference. It needs the `test` extra, and takes a few minutes.
"""

import argparse
import difflib
import hashlib
import importlib
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import warnings
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks import memory, networks, operations  # noqa: E402

HEADLINE = ["efficientnet_b0", "mobilenetv2_100", "resnext50_32x4d", "resnet18"]
# Exported, these spell out their activations, layer norms and padding.
OTHERS = ["convnext_tiny", "mobilenetv3_small_100", "tf_efficientnetv2_b0"]


def workloads(folder):
    """Each is a name and a call, which uses only the public interface."""
    import torch

    import stridewise as sw
    import stridewise.models
    import stridewise.onnx

    def model(name):
        stridewise.models.load(name, weights=networks.weights_file(name, folder))(networks.images(1))

    def onnx(name):
        session = stridewise.onnx.load(networks.onnx_file(name, networks.weights_file(name, folder), 1))
        session.run(None, {session.get_inputs()[0].name: networks.images(1)})

    def training_step(name):
        net = stridewise.models.load(name, weights=networks.weights_file(name, folder))

        def loss(params, state, images, labels):
            logits, state = net.apply(params, state, images, train=True)
            return sw.cross_entropy(logits, labels), state

        sw.compile(sw.grad(loss, has_aux=True))(net.params, net.state, networks.images(4), np.arange(4))

    def torch_step(name):
        torch.compiler.reset()
        net = torch.compile(
            networks.load(name, networks.weights_file(name, folder)).train(), backend="stridewise"
        )
        net(torch.from_numpy(networks.images(4))).sum().backward()

    for run, names in ((model, HEADLINE), (onnx, HEADLINE + OTHERS), (training_step, HEADLINE[::3])):
        yield from ((f"{run.__name__} {name}", partial(run, name)) for name in names)
    yield "torch_step mobilenetv2_100", partial(torch_step, "mobilenetv2_100")
    convolutions = {name: row for group in operations.GROUPS.values() for name, row in group.items()}
    eager = {name: row for name, row in memory.OPERATIONS.items() if isinstance(row, memory.Eager)}
    for suite, rows in ((operations, convolutions), (memory, eager)):
        for name, row in rows.items():
            for is_last in (False, True):
                call = suite.with_stridewise(suite.Variant(row, is_last, gradients=True), threads=1)
                yield f"{name}, channels {'last' if is_last else 'first'}", call


@cache
def module_with(name):
    """Private names are found wherever a commit keeps them."""
    package = Path(importlib.import_module("stridewise").__file__).parent
    definition = re.compile(rf"^(def {name}\(|class {name}\b|{name} = )", re.MULTILINE)
    (path,) = (path for path in package.rglob("*.py") if definition.search(path.read_text("utf-8")))
    return importlib.import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))


def private(name):
    return getattr(module_with(name), name)


def hint(value):
    """A symbol's value at the sizes that were planned for."""
    return getattr(value, "hint", value)


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def described(leaf):
    """A run-time argument: a number, a table, or a place in a buffer."""
    leaf = hint(leaf)
    if isinstance(leaf, np.ndarray):
        return digest(leaf.tobytes())
    return str(leaf) if isinstance(leaf, int) else f"{leaf.buffer.kind}{leaf.buffer.number}+{leaf.offset}"


class Recorder:
    """Takes the place of linking. For each plan it keeps a few lines, which name kernels by their text."""

    def __init__(self):
        self.lines, self.kernels, self._known = [], {}, {}

    def kernel(self, key, texts):
        if key not in self._known:
            text = texts()
            self._known[key] = digest(text.encode())
            self.kernels[self._known[key]] = text
        return f"kernel {self._known[key]}"

    def plan(self, plan):
        constants = digest(b"".join(hint(array).tobytes() for array in plan.constants))
        self.lines.append(f"plan of {len(plan.steps)} steps, arena {plan.arena_bytes}, constants {constants}")
        return plan.arguments

    def load(self, arguments, constants):
        return SimpleNamespace(run=lambda arrays: [y.fill(0) for y in arrays[arguments:]])

    def cpu(self, plan, launches):
        for launch in launches:
            for stage in launch.stages:
                key, leaves = stage.flatten()
                text = lambda stage=stage: private("print_llvm")(stage.trace(), "kernel", "x86_64")  # noqa: E731
                work = f"{stage.tasks} tasks, scratch {max(each.scratch_bytes for each in launch.stages)}"
                self.lines.append(
                    f"{self.kernel((stage.kernel, key), text)}, {work}: {' '.join(map(described, leaves))}"
                )
        return self.plan(plan)

    def gpu(self, backend, plan):
        dialects = [private(name) for name in ("OPENCL", "CUDA", "HIP")]

        def texts(launch):
            traced, shape = launch.trace(), (launch.group_size, launch.index)
            return "\n".join(private("print_c")(traced, "kernel", dialect, *shape) for dialect in dialects)

        for launch in backend.launches(plan):
            kernel = self.kernel(launch.source(dialects[0]).name, partial(texts, launch))
            arguments = " ".join(map(described, [*launch.arrays, *launch.numbers]))
            self.lines.append(f"{kernel}, {launch.groups} groups: {arguments}")
        return self.plan(plan)


def record(target, folder, output):
    """Runs in a process of its own, with one side's package on its path."""
    recorder, plans = Recorder(), {}
    if target == "cpu":
        importlib.import_module("stridewise.backends.cpu.runtime.linking").link = recorder.cpu
        private("cpu_backend")().load = recorder.load
    else:
        h100 = private("gpu_properties")("H100", units=132, memory_bytes=80 << 30)
        backend = private("GpuBackend")(
            SimpleNamespace(properties=h100, libraries=(), dialect=private("CUDA"))
        )
        backend.link, backend.load = partial(recorder.gpu, backend), recorder.load
        module_with("cpu_backend").cpu_backend = lambda: backend
    warnings.simplefilter("ignore")
    for name, call in workloads(folder):
        recorder.lines = plans[f"{target}: {name}"] = []
        call()
    output.write_text(json.dumps({"plans": plans, "kernels": recorder.kernels}))


def source_of(commit, folder):
    if commit is None:
        return ROOT / "src"
    archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, check=True, capture_output=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


def recorded(source, work):
    """The plans and kernels of the package in `source`."""
    plans, kernels = {}, {}
    for target in ("cpu", "gpu"):
        command = [sys.executable, __file__, "--record", target, "--work", work, "-"]
        with tempfile.TemporaryDirectory() as empty:  # A stored plan would not be linked again.
            settings = {"PYTHONPATH": str(source), "STRIDEWISE_CACHE_DIR": empty}
            subprocess.run(command, env=os.environ | settings, check=True)
        found = json.loads((work / "record.json").read_text())
        plans, kernels = plans | found["plans"], kernels | found["kernels"]
    return plans, kernels


def differences(old, new, kernels):
    """For two lists of lines: the first few that differ, and the first few of the first kernel that does."""
    yield from list(difflib.unified_diff(old, new, lineterm="", n=0))[2:8]
    for names in zip(*([line[7:23] for line in lines if line.startswith("kernel")] for lines in (old, new))):
        if names[0] != names[1]:
            yield from list(
                difflib.unified_diff(*(kernels[name].splitlines() for name in names), lineterm="")
            )[2:22]
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?")
    parser.add_argument(
        "--work", type=Path, default=ROOT / "results/networks", help="keeps the networks' files"
    )
    parser.add_argument("--record", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    if options.record:
        return record(options.record, options.work, options.work / "record.json")
    with tempfile.TemporaryDirectory() as folder:
        sources = [source_of(getattr(options, side), Path(folder, side)) for side in ("old", "new")]
        (old, old_kernels), (new, new_kernels) = (recorded(source, options.work) for source in sources)
    changed = [name for name in old if old[name] != new[name]]
    for name in changed:
        print(name, *differences(old[name], new[name], old_kernels | new_kernels), sep="\n    ")
    launches = sum(line.startswith("kernel") for lines in new.values() for line in lines)
    print(f"{len(changed)} of {len(new)} workloads differ ({launches} launches, {len(new_kernels)} kernels).")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main())
