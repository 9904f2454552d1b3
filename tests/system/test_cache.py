"""The disk cache: whatever state its folder is in, results are right and there is at most one warning."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import graphs
import h100
import numpy as np
import pytest
from common import run_python

import stridewise as sw
from stridewise.backends import cache
from stridewise.backends.cpu import isa
from stridewise.backends.cpu.runtime import linking
from stridewise.lang.dialects import CUDA
from stridewise.lang.llvm import print_llvm

pytestmark = pytest.mark.cpu
needs_posix = pytest.mark.skipif(not hasattr(os, "geteuid"), reason="needs POSIX permissions and limits")
needs_root = pytest.mark.skipif(getattr(os, "geteuid", lambda: 1)() != 0, reason="needs root to change users")
NOBODY = 65534
OLD_CPU = "cortex-a35" if isa.ARCHITECTURE == "aarch64" else "nocona"

CALL = """
    with sw.profile() as p:
        assert sw.relu(np.float32([-1, 2])).tolist() == [0, 2]
    print({(1, 0): "compiled", (0, 1): "loaded"}.get((p.kernels_compiled > 0, p.kernels_loaded > 0), "both"))
"""


def call(folder, before="", warns=None, **environment):
    """Whether a new process "compiled" its kernels, "loaded" them, or did "both"."""
    done = run_python(f"\n    {before}{CALL}", STRIDEWISE_CACHE_DIR=folder, **environment)
    assert done.stderr.count("Warning: ") == (warns is not None)
    assert warns is None or f"({warns}" in done.stderr
    return done.stdout.strip()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """This process's cache, with one entry. A warning that a test does not expect fails it."""
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "cache"))
    with warnings.catch_warnings(action="error"):
        cache.write("first", b"code")
        assert cache.read("first") == b"code"
        yield tmp_path / "cache"


def age(path, hours):
    os.utime(path, (time.time() - 3600 * hours,) * 2)


def test_a_second_process_traces_no_kernel_and_lists_no_cache_folder(tmp_path):
    folder = tmp_path / "not" / "there"
    assert call(folder) == "compiled"
    forbid = "import stridewise.lang.builder as b, stridewise.backends.cache as c; "
    assert call(folder, forbid + "b.Builder.__init__ = c._files = None") == "loaded"


@pytest.mark.parametrize(
    "change",
    [
        "from stridewise.backends import cache; cache.__version__ = '99'",
        "import llvmlite; llvmlite.__version__ = '99'",
        f"from stridewise.backends.cpu import isa; isa.host_cpu = lambda: {OLD_CPU!r}",
        "from stridewise.backends.cpu import isa; "
        "isa._HOST = isa._HOST._replace(features=isa._HOST.features | {'new'})",
    ],
    ids=["version", "llvmlite", "CPU", "features"],
)
def test_entries_from_another_version_or_cpu_are_not_used(tmp_path, change):
    assert call(tmp_path, STRIDEWISE_ISA="") == "compiled"
    assert call(tmp_path, change, STRIDEWISE_ISA="") == "compiled"


def test_damaged_entries_are_compiled_again_and_mended(tmp_path):
    call(tmp_path)
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:-9] + b"x" * 9)
    assert [call(tmp_path), call(tmp_path)] == ["compiled", "loaded"]


def test_no_cut_flipped_or_renamed_entry_is_read(folder):
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], whole + b"\0"):
            entry.write_bytes(damaged)
            assert cache.read("first") is None
    entry.with_stem("second").write_bytes(whole)
    assert cache.read("second") is None


def test_a_folder_that_cannot_be_made_warns_once(tmp_path):
    (tmp_path / "file").touch()
    assert call(tmp_path / "file" / "cache", warns="") == "compiled"


@needs_posix
def test_a_full_disk_warns_once_and_is_left_clean(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert call(tmp_path, limit, warns="File too large", PYTHONDONTWRITEBYTECODE=1) == "compiled"
    assert list(tmp_path.iterdir()) == []


@needs_posix
def test_a_process_killed_while_it_writes_leaves_no_entry(tmp_path):
    limit = """
    import resource, signal
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"""
    killed = run_python(limit + CALL, False, STRIDEWISE_CACHE_DIR=tmp_path, PYTHONDONTWRITEBYTECODE=1)
    assert killed.returncode == -signal.SIGXFSZ
    (draft,) = tmp_path.iterdir()
    assert draft.stat().st_size == 100
    age(draft, hours=2)
    assert call(tmp_path) == "compiled"
    assert not draft.exists()


def test_eight_cold_processes_share_a_folder(tmp_path):
    with ThreadPoolExecutor(8) as starters:
        assert "compiled" in set(starters.map(call, [tmp_path / "new"] * 8))
    assert call(tmp_path / "new") == "loaded"
    assert {file.suffix for file in (tmp_path / "new").iterdir()} == {".kernel"}


@needs_posix
@pytest.mark.parametrize("mode", [0o775, 0o757, 0o1777])
def test_a_folder_that_others_can_write_is_not_used(folder, mode):
    folder.chmod(mode)
    assert cache.read("first") is None
    with pytest.warns(RuntimeWarning, match="other users can write") as caught:
        cache.write("second", b"code")
        cache.write("third", b"code")
    assert (len(caught), cache.usage()[0]) == (1, 1)


@needs_posix
def test_an_entry_that_others_can_write_is_replaced(folder):
    (folder / "first.kernel").chmod(0o666)
    assert cache.read("first") is None
    cache.write("first", b"anew")
    assert cache.read("first") == b"anew"


@needs_root
@pytest.mark.parametrize("name", [".", "first.kernel"])
def test_what_another_user_owns_is_not_read(folder, name):
    os.chown(folder / name, NOBODY, NOBODY)
    assert cache.read("first") is None


def test_the_least_recently_used_entries_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 64 * 4096)
    monkeypatch.setattr(cache, "_room", {})
    (folder / "notes.txt").write_bytes(bytes(10**6))
    age(folder / "first.kernel", hours=999)
    for number in range(200):
        assert cache.read("first") == b"code"
        cache.write(f"k{number}", bytes(5000))
        age(folder / f"k{number}.kernel", hours=200 - number)
        assert cache.usage()[0] <= 32
    kept = [number for number in range(200) if cache.read(f"k{number}")]
    assert kept == list(range(200 - len(kept), 200))
    assert len(kept) > 25
    assert (cache.clear(), os.listdir(folder)) == (len(kept) + 1, ["notes.txt"])


def test_compiles_and_hits_are_counted(folder):
    compiled, loaded = cache.counts()
    cache.write("second", b"code")
    assert [cache.read(key) for key in ("first", "second", "third")] == [b"code", b"code", None]
    assert cache.counts() == (compiled + 1, loaded + 2)


@needs_posix
def test_a_user_with_no_home_gets_a_temporary_folder(tmp_path):
    homeless = "import os, pwd; os.environ.pop('HOME', None); pwd.getpwuid = {}.__getitem__"
    assert call("", homeless, TMPDIR=tmp_path, XDG_CACHE_HOME="") == "compiled"
    assert [path.name for path in tmp_path.iterdir()] == [f"stridewise-{os.geteuid()}"]


def warm(folder, *arguments, before="", check=True):
    command = f"raise SystemExit(main({['cache', 'warm', *map(str, arguments)]}))"
    code = f"import os; os.umask(0o022); from stridewise.cli import main; {before}\n{command}"
    return run_python(code, check, STRIDEWISE_CACHE_DIR=folder)


@pytest.mark.slow
@needs_posix
def test_a_folder_warmed_on_a_lesser_cpu_serves_read_only_with_no_compile():
    """As root, another user runs from it."""
    code = f"""
    import os
    from stridewise import models
    from stridewise.backends import cache
    from stridewise.backends.cpu.runtime import codegen
    from stridewise.runtime.program import cpu_backend
    from stridewise.runtime.program import _planning
    from stridewise.backends.cpu import lowering
    from stridewise.lang import llvm
    model = models.load("resnet18", "random")
    images = np.random.default_rng(0).random((2, 40, 40, 3), np.float32).transpose(0, 3, 1, 2)
    cpu_backend(), _planning(), cache.plan_key("The package may lie where the other user cannot read it.")
    os.geteuid() or os.setuid({NOBODY})
    logits = model(images)
    sw.set_num_threads(3)
    print((model(images.copy()) == logits).all(), *cache.counts())
    sw.tanh(images), sw.relu(images)
    """
    lesser = "from stridewise.backends.cpu import isa; isa._usable = lambda: [*isa.ISAS][-1:]"
    with tempfile.TemporaryDirectory() as top:
        os.chmod(top, 0o755)
        folder, name = Path(top, "cache"), isa.current().name
        said = warm(folder, "resnet18", "--shape", "2,3,40,40", "--isa", name, before=lesser).stdout
        kernels = int(
            re.fullmatch(rf"Compiled (\d+) kernels and 2 plans for {name} .* found 0 kernels\n", said)[1]
        )
        assert len(list(folder.glob("*.kernel"))) == kernels
        folder.chmod(0o555)
        done = run_python(code, STRIDEWISE_CACHE_DIR=folder)
    assert done.stdout == f"True 0 {kernels}\n"
    assert (done.stderr.count("Warning: "), done.stderr.count("(Permission denied)")) == (1, 1)


@pytest.mark.slow
@pytest.mark.skipif(isa.ARCHITECTURE != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user")
def test_warming_runs_no_instruction_that_the_host_lacks(tmp_path):
    options = "resnet18", "--shape=1,3,32,32", "--isa=avx512"
    command = "qemu-x86_64", "-cpu", "Haswell", sys.executable, "-m", "stridewise", "cache", "warm", *options
    subprocess.run(command, env=os.environ | {"STRIDEWISE_CACHE_DIR": str(tmp_path)}, check=True)
    assert warm(tmp_path, *options).stdout.startswith("Compiled 0 kernels")


def test_an_onnx_model_is_warmed_for_the_shapes_of_its_inputs(tmp_path):
    import onnx.parser

    header = '<ir_version: 8, opset_import: ["": 17]>'
    graph = "g (float[n, 8] x, float[8, 5] w) => (float[n, 5] y) { p = MatMul(x, w) y = Relu(p) }"
    onnx.save(onnx.parser.parse_model(header + graph), path := tmp_path / "model.onnx")
    warm(tmp_path, path, "--shape=x=1,8", "--shape=w=8,5", "--shape=x=30,8")
    code = f"""
    import stridewise.onnx
    with sw.profile() as p:
        for n in (1, 30):
            sw.onnx.load({str(path)!r}).run(None, dict(x=np.ones((n, 8), "f4"), w=np.ones((8, 5), "f4")))
    print(p.kernels_compiled, p.kernels_loaded > 0)
    """
    assert run_python(code, STRIDEWISE_CACHE_DIR=tmp_path).stdout == "0 True\n"


@pytest.mark.parametrize(
    ("options", "cause"),
    [("--isa=sse9", "sse9 is not an instruction set of"), ("--shape=1,3,8,8", "Stridewise cannot cache")],
)
def test_warming_that_cannot_work_fails_in_one_line(tmp_path, options, cause):
    (tmp_path / "file").touch()
    done = warm(tmp_path / "file", "resnet18", options, check=False)
    assert done.returncode == 1
    assert re.fullmatch(f"stridewise: error: {cause}.*\n", done.stderr)


@pytest.mark.slow
def test_the_key_covers_every_file_that_runs_while_a_kernel_is_written(monkeypatch):
    package, ran, launches = Path(sw.__file__).parent, set(), []
    monkeypatch.setattr(linking, "link", lambda plan, found: launches.extend(found))
    for name in graphs.SPATIAL | graphs.REDUCTIONS | graphs.MOVES:
        graph = graphs.having(np.random.default_rng(0), name, size=2)
        sw.compile(graph).explain(*graph.arguments)
        if not re.search("'(winograd|fft)'", str(graph)):  # A GPU has neither algorithm.
            launches += [launch for _, launch in h100.launches(graph, *graph.arguments)]
    sys.setprofile(lambda frame, *_: ran.add(frame.f_code.co_filename))
    try:
        for launch in (launch for launch in launches if hasattr(launch, "trace")):
            if hasattr(launch, "source"):
                launch.source(CUDA).text()
            else:
                print_llvm(launch.trace(), "kernel", "x86_64")
    finally:
        sys.setprofile(None)
    ours = {path for path in map(Path, ran) if path.is_relative_to(package)}
    assert {"lang/llvm.py", "lang/c.py", "backends/cpu/gemm/kernel.py"} < {
        x.relative_to(package).as_posix() for x in ours
    }
    assert ours <= set(map(Path, cache.sources()))


def test_a_change_to_any_file_changes_the_key_of_kernels_or_of_plans(monkeypatch):
    contents = {str(path): path.read_bytes() for path in Path(sw.__file__).parent.rglob("*.py")}
    sources = {of_kernels: cache.sources(of_kernels) for of_kernels in (True, False)}
    monkeypatch.setattr(cache, "sources", sources.get)
    keys = set()
    for changed in (None, *contents):
        monkeypatch.setattr(cache, "_contents", lambda path, x=changed: contents[path] + b"#" * (path == x))
        keys.add(tuple(map(cache._source_digest.__wrapped__, sources)))
    assert len(keys) == len(contents) + 1
