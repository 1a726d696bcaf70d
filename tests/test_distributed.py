"""DDP and FSDP2 in two real processes. The checks themselves are in `two_ranks.py`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    path = os.pathsep.join([str(ROOT / "src"), str(ROOT)])
    done = subprocess.run(
        [*launcher, *local, "-m", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,  # a gloo rank can hang as it shuts down
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def test_two_ranks_give_the_gradients_of_one(tmp_path):
    assert torchrun("tests.two_ranks", tmp_path).count("all checks passed") == 2


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_the_example_trains_and_resumes(engine, tmp_path):
    arguments = "examples.distributed", "--engine", engine, "--folder", tmp_path, "--steps"
    assert "step 2" in torchrun(*arguments, 2)
    resumed = torchrun(*arguments, 3)
    assert "step 3" in resumed
    assert "step 2" not in resumed
