"""Two real processes, on gloo over the loopback interface, started once for all the checks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from headwise.distributed import sequence_parallel_attention
from tests.distributed.checks import CHECKS, TIMEOUT


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.distributed.checks"]
    ranks = [
        subprocess.Popen([*command, rank, folder], env=environment, cwd=Path(__file__).parents[2]) for rank in "01"
    ]
    try:
        for process in ranks:
            process.wait(3 * TIMEOUT)
    finally:
        for process in ranks:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKS)
def test_two_ranks(outcomes, name):
    for outcome in outcomes[: 1 if "dead_rank" in name else 2]:
        assert outcome.get(name) == "passed", outcome.get(name, "not reached, as an earlier check failed")


def test_without_a_process_group_the_error_says_how_to_make_one():
    x = torch.ones(2, 3, 4)
    with pytest.raises(ValueError, match="init_process_group"):
        sequence_parallel_attention(x, x, x)
