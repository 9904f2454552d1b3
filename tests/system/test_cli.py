"""The `stridewise` command: in this process where that shows enough, else in a new one."""

import contextlib
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import termios

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from timm_oracle import CAT, COFFEE

import stridewise as sw
from stridewise import models
from stridewise.cli import main

pytestmark = pytest.mark.cpu

COMMAND = [sys.executable, "-m", "stridewise"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture
def run(capsys):
    """Run the command here, and give its status, stdout and stderr."""

    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="module", autouse=True)
def _download():
    """Fetch the default weights first, so that no test's stderr holds the download's messages."""
    models.load("resnet18")


def spawn(*arguments, **variables):
    done = subprocess.run([*COMMAND, *map(str, arguments)], env=os.environ | variables, timeout=120, **PIPES)
    return done.returncode, done.stdout, done.stderr


def saved_model(folder, head_bias, labels):
    model = models.load("resnet18", "random", num_classes=len(labels))
    head = {"fc.weight": np.zeros((len(labels), 512)), "fc.bias": np.array(head_bias)}
    models.save(folder / "model.safetensors", model.params | model.state | head)
    (folder / "config.json").write_text(json.dumps({"label_names": labels}))
    return folder


def test_classify_prints_five_classes_for_each_image(run):
    status, out, err = run("classify", CAT, COFFEE)
    lines = out.splitlines()
    assert (status, err, len(lines)) == (0, "", 12)
    assert (lines[0], lines[6]) == (str(CAT), str(COFFEE))
    assert " cat" in lines[1]
    assert "espresso" in lines[7]
    percentages = [float(line.partition("%")[0]) for line in lines[1:6]]
    assert percentages == sorted(percentages, reverse=True)
    assert 50 < sum(percentages) < 100.3


def test_a_bad_image_does_not_lose_the_others(run, tmp_path):
    (tmp_path / "cut.png").write_bytes(CAT.read_bytes()[:50_000])
    (empty := tmp_path / "empty").mkdir()
    status, out, err = run("classify", empty, tmp_path / "absent.png", CAT, tmp_path / "cut.png", COFFEE)
    assert status == 1
    assert out == run("classify", CAT, COFFEE)[1]
    folder, absent, cut = err.splitlines()
    assert absent == f"stridewise: error: cannot read {tmp_path}/absent.png: No such file or directory"
    assert "truncated" in cut.lower()
    assert folder == f"stridewise: error: found no files in {empty}"


def test_a_folder_of_photos_is_classified(tmp_path):
    """In a new process, where nothing else has taught Pillow to read HEIC."""
    (tmp_path / "trip").mkdir()
    pillow_heif.from_pillow(Image.open(CAT)).save(tmp_path / "IMG_0001.HEIC", quality=90)
    shutil.copy(COFFEE, tmp_path / "trip" / "cup")
    (tmp_path / ".DS_Store").write_bytes(b"Bud1")
    status, out, err = spawn("classify", tmp_path)
    lines = out.splitlines()
    assert (status, err) == (0, "")
    assert lines[::6] == [f"{tmp_path}/IMG_0001.HEIC", f"{tmp_path}/trip/cup"]
    assert " cat" in lines[1]
    assert "espresso" in lines[7]


def test_a_file_in_a_folder_that_is_no_picture_is_named(run, tmp_path):
    (tmp_path / "a.txt").write_text("not a picture")
    photo = shutil.copy(CAT, tmp_path / "b.png")
    (tmp_path / "loop").symlink_to(tmp_path)
    status, out, err = run("classify", tmp_path)
    assert (status, out) == (1, run("classify", photo)[1])
    text, link = err.splitlines()
    assert text.startswith(f"stridewise: error: cannot read {tmp_path}/a.txt: not an image")
    assert link == f"stridewise: error: cannot read {tmp_path}/loop: Is a directory"


def test_names_and_labels_are_escaped(run, tmp_path):
    folder = saved_model(tmp_path, np.log([1, 3]), ["dog\x1b[2J", "gâteau\r\x9b"])
    shutil.copy(CAT, tmp_path / "a\x1b]0;\n.png")
    status, out, err = run("classify", tmp_path / "a\x1b]0;\n.png", "b\x07\udcff.png", "--weights", folder)
    assert status == 1
    assert out.splitlines() == [
        rf"{tmp_path}/a\x1b]0;\n.png",
        r"   75.0%  gâteau\r\x9b",
        r"   25.0%  dog\x1b[2J",
    ]
    assert r"b\x07\udcff.png" in err
    assert r"--\x1b[2J" in run("info", "--\x1b[2J")[2]


def test_an_ascii_terminal_gets_escapes(tmp_path):
    shutil.copy(CAT, tmp_path / "猫.png")
    status, out, _ = spawn("classify", tmp_path / "猫.png", "--profile", PYTHONIOENCODING="ascii")
    assert status == 0
    assert r"\u732b.png" in out


def test_weights_that_give_nan_are_an_error(run, tmp_path):
    status, out, err = run("classify", CAT, "--weights", saved_model(tmp_path, [0, np.nan], ["a", "b"]))
    assert (status, out) == (1, "")
    assert "not finite" in err


def test_classify_can_profile(run):
    status, out, _ = run("classify", CAT, "--profile")
    assert status == 0
    assert out.startswith(run("classify", CAT)[1])
    assert "GFLOP/s" in out


def test_profile_prints_a_table_and_writes_a_trace(run, tmp_path):
    trace = tmp_path / "trace.json"
    status, out, err = run("profile", "resnet18", "--shape", "1,3,97,131", "--calls", 2, "--trace", trace)
    assert (status, err) == (0, "")
    assert out.startswith("resnet18, input 1×3×97×131, 2 calls")
    assert "GFLOP/s" in out
    assert len(json.loads(trace.read_text())["traceEvents"]) >= 2 * 20


def test_info(run):
    status, out, _ = run("info")
    assert status == 0
    assert re.search(rf"^Stridewise +{re.escape(sw.__version__)}$", out, re.MULTILINE)
    assert re.search(rf"^Threads +{sw.get_num_threads()}$", out, re.MULTILINE)
    assert "LLVM" in out
    assert "resnext50_32x4d" in out


def test_cache_counts_and_clears(tmp_path):
    here = {"STRIDEWISE_CACHE_DIR": str(tmp_path)}
    script = "import numpy as np, stridewise as sw; sw.conv(np.ones((1, 4, 8, 8)), np.ones((4, 4, 3, 3)))"
    subprocess.run([sys.executable, "-c", script], env=os.environ | here, check=True)
    status, out, _ = spawn("cache", **here)
    assert status == 0
    assert str(tmp_path) in out
    files = re.search(r"\(([1-9]\d* files?),", out)[1]
    assert spawn("cache", "clear", **here)[1].startswith(f"Removed {files} from")
    assert "(0 files, 0.0 MB)" in spawn("cache", **here)[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["classify", CAT, "--model", "resnet81"], "Did you mean 'resnet18'"),
        (["classify", CAT, "--weights", "absent.safetensors"], "No such file"),
        (["classify", CAT, "--weights", CAT], "not a safetensors file"),
        (["classify", CAT, "--model", "resnet50", "--weights", "timm/resnet18.a1_in1k"], "for resnet18, not"),
        (["classify", CAT, "--device", "abacus"], "device 'abacus' is unknown"),
        (["profile", "resnet18", "--calls", 1, "--trace", CAT / "trace.json"], "Not a directory"),
        (["profile", "resnet18", "--shape", "1000000,3,1000000,1000"], "allocate"),
    ],
)
def test_user_errors_take_one_line(run, arguments, cause):
    status, _, err = run(*arguments)
    assert status == 1
    assert re.fullmatch(rf"stridewise: error: .*{cause}.*\n", err)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "COMMAND"),
        (["classify"], "IMAGE"),
        (["cache", "purge"], "invalid choice"),
        (["profile", "resnet18", "--shape", "224,224"], "four sizes"),
        (["profile", "resnet18", "--shape", "1,224,224,3"], "3 channels"),
        (["profile", "resnet18", "--calls", "0"], "positive integer"),
    ],
)
def test_usage_errors(run, arguments, cause):
    status, _, err = run(*arguments)
    assert status == 2
    assert cause in err.splitlines()[-1]


@pytest.mark.parametrize("variable", ["STRIDEWISE_ISA", "STRIDEWISE_NUM_THREADS"])
@pytest.mark.parametrize("arguments", [["info"], ["classify", CAT]], ids=["info", "classify"])
def test_a_bad_setting_takes_one_line(arguments, variable):
    status, _, err = spawn(*arguments, **{variable: "many"})
    assert status == 1
    assert re.fullmatch(rf"stridewise: error: .*{variable}.*\n", err)


def test_help_imports_nothing_heavy():
    status, out, imports = spawn("--help", PYTHONPROFILEIMPORTTIME="1")
    assert status == 0
    assert all(command in out for command in ("classify", "profile", "info", "cache"))
    assert not re.search(r"PIL|huggingface_hub|tqdm|safetensors|stridewise\.models", imports)


def test_a_long_list_shows_a_bar_on_a_terminal():
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with subprocess.Popen([*COMMAND, "classify", *[CAT] * 12], **PIPES | {"stderr": terminal}) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # Linux ends a terminal's output with an error.
            while chunk := os.read(screen, 4096):
                shown += chunk
        os.close(screen)
        assert len(process.stdout.readlines()) == 12 * 6
    assert process.returncode == 0
    assert b"12/12" in shown


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        (lambda process: process.stdout.close(), 141),
        (lambda process: process.send_signal(signal.SIGINT), 130),
    ],
    ids=["broken pipe", "interrupt"],
)
def test_being_stopped_is_quiet(stop, status):
    def allow_interrupts():  # A shell's background jobs inherit an ignored SIGINT.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(
        [*COMMAND, "classify", *[CAT] * 200], preexec_fn=allow_interrupts, **PIPES
    ) as process:
        process.stdout.readline()
        stop(process)
        assert process.stderr.read() == ""
    assert process.returncode == status
