import os

import pytest
from support import run_python

CALL = """
    with sw.profile() as p:
        assert sw.relu(np.float32([-1, 2])).tolist() == [0, 2]
    print(p.kernels_compiled > 0, p.kernels_loaded > 0)
"""


def test_a_second_process_traces_no_kernel(tmp_path):
    assert run_python(CALL, STRIDEWISE_CACHE_DIR=tmp_path).stdout == "True False\n"
    no_tracing = "\n    from stridewise.lang.builder import Builder; Builder.__init__ = None"
    assert run_python(no_tracing + CALL, STRIDEWISE_CACHE_DIR=tmp_path).stdout == "False True\n"


def test_another_instruction_set_has_its_own_entries(tmp_path):
    run_python(CALL, STRIDEWISE_CACHE_DIR=tmp_path, STRIDEWISE_ISA="")
    assert run_python(CALL, STRIDEWISE_CACHE_DIR=tmp_path, STRIDEWISE_ISA="generic").stdout == "True False\n"


@pytest.mark.parametrize(
    "damage", [lambda code: code[:100], lambda code: code[:-9] + b"x" * 9, lambda code: b""]
)
def test_a_damaged_entry_is_compiled_again(tmp_path, damage):
    run_python(CALL, STRIDEWISE_CACHE_DIR=tmp_path)
    for entry in tmp_path.iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    assert run_python(CALL, STRIDEWISE_CACHE_DIR=tmp_path).stdout == "True False\n"
    assert run_python(CALL, STRIDEWISE_CACHE_DIR=tmp_path).stdout == "False True\n"


def test_an_unusable_folder_warns_once(tmp_path):
    (tmp_path / "file").touch()
    done = run_python(CALL, STRIDEWISE_CACHE_DIR=tmp_path / "file" / "cache")
    assert done.stderr.count("cannot cache kernels") == 1


@pytest.mark.skipif(not hasattr(os, "geteuid"), reason="needs POSIX permissions")
def test_code_is_not_loaded_from_a_folder_that_others_can_write(tmp_path):
    run_python(CALL, STRIDEWISE_CACHE_DIR=tmp_path)
    tmp_path.chmod(0o777)
    done = run_python(CALL, STRIDEWISE_CACHE_DIR=tmp_path)
    assert (done.stdout, done.stderr.count("(other users can write")) == ("True False\n", 1)
