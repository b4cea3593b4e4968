import json

import numpy as np
import pytest

from tests import traces
from tests.analysis.test_distributed import data_parallel
from tests.checkpoint.samples import write_safetensors
from tests.machine import repeated_on, write_job
from tests.monitor.folders import write_rank

LLAMA = {"model_type": "llama", "vocab_size": 1024, "hidden_size": 256, "intermediate_size": 512}
LLAMA |= {"num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
DEVICE = 'name = "mine"\nbf16_tflops = 123\nbandwidth_gb_s = 1000\nmemory_gib = 80\n'


def fill(folder):
    """One of each thing that a tool reads. In `slow`, rank 2's loader takes 5 ms longer."""
    write_job(folder / "slow", repeated_on(4, data_parallel(late_loader), steps=6))
    traces.write(folder / "small/rank0.json", traces.training(), rank=0)
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(LLAMA))
    write_safetensors(folder / "model/model.safetensors", {"weight": np.ones((2, 3), np.float32)})
    (folder / "device.toml").write_text(DEVICE)
    write_rank(folder / "job", 0, 1)
    return folder


def late_loader(rank):
    if rank.number == 2:
        rank.load(5000)


@pytest.fixture
def logs(tmp_path):
    return fill(tmp_path / "logs")
