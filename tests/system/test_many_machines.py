"""The examples for DistributedDataParallel and Dask, with their processes on the loopback interface."""

import re
import subprocess
import sys

import pytest
from common import ROOT

pytestmark = [pytest.mark.cpu, pytest.mark.subprocess]

EXAMPLES = ROOT / "examples"


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_two_ranks_learn_what_they_learn_in_eager_pytorch():
    output = run("train_distributed.py")
    assert "in 4 plans" in output  # Forward and backward, for each of two buckets.
    first, last = map(float, re.search(r"loss: (\S+) at first, (\S+) after", output).groups())
    assert last < first / 2
    assert float(re.search(r"eager PyTorch on 2 ranks: (\S+)", output)[1]) < 1e-4


def test_a_dask_cluster_matches_a_plain_loop():
    assert "8 of 8 batches" in run("map_with_dask.py", "--side=64")
