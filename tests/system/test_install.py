"""The package works once it is installed outside the checkout, on a machine with no C compiler."""

import os
import shutil
import subprocess
import sys

import pytest
from common import ROOT

pytestmark = [pytest.mark.cpu, pytest.mark.slow]


USE = """
import importlib.metadata, pathlib, shutil, sys
import numpy as np, onnx, stridewise.onnx

assert pathlib.Path(stridewise.__file__).is_relative_to(sys.prefix)
assert not any(map(shutil.which, ["cc", "gcc", "clang", "c++", "as", "ld"]))
assert "stridewise" in importlib.metadata.entry_points(group="torch_dynamo_backends").names

model = onnx.parser.parse_model('''
    <ir_version: 8, opset_import: ["" : 17]>
    sums (float[1, 1, 2, 3] x) => (float[1, 1, 1, 2] y) <float[1, 1, 2, 2] w = {1, 1, 1, 1}> {
        h = Conv(x, w)
        y = Relu(h)
    }
''')
onnx.save(model, "sums.onnx")
x = np.array([[[[-9, 1, 2], [0, 3, 4]]]], np.float32)
print(*stridewise.onnx.load("sums.onnx").run(None, {"x": x})[0].ravel())
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=1200, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository with the tracked files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "--all"], [*author, "commit", "--message=Copy the checkout"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_classifies_and_runs_an_onnx_model(source, repository, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    (programs / "git").symlink_to(shutil.which("git"))
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CC")}
    environment |= {"PATH": str(programs), "STRIDEWISE_CACHE_DIR": str(tmp_path / "cache")}
    elsewhere = {"cwd": tmp_path, "env": environment}

    url = f"git+file://localhost{repository}"  # Older pips take a URL with no host for a path.
    if source == "wheel":
        run("pip", "wheel", "--no-deps", repository, **elsewhere)
        url = next(tmp_path.glob("stridewise-*-py3-none-any.whl")).as_uri()
    run("pip", "install", "--no-compile", f"stridewise[models,onnx] @ {url}", **elsewhere)

    photo = shutil.copy(ROOT / "examples" / "cat.jpg", tmp_path / "photo.jpg")
    assert " cat" in run("stridewise", "classify", photo, **elsewhere)
    assert run("python", "-c", USE, **elsewhere).split() == ["0.0", "10.0"]
