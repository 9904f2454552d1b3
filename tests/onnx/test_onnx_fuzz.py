"""Mutated files give a right result or a clear error, and never a crash or a hang."""

import subprocess
import sys
from collections import Counter

import pytest
from common import ROOT

MUTANTS = 150


@pytest.mark.cpu
@pytest.mark.draws(1)
@pytest.mark.subprocess
def test_mutated_models(rng):
    command = [
        sys.executable,
        ROOT / "tests/support/onnx_fuzz.py",
        str(rng.integers(2**31)),
        str(MUTANTS),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, f"{command}: mutant {done.stdout.splitlines()[-1:]}\n{done.stderr}"
    outcomes = Counter(line.split()[1] for line in done.stdout.splitlines())
    assert outcomes.total() == MUTANTS
    assert min(outcomes["refused"], outcomes["matched"]) > MUTANTS / 15
