"""A mixture of experts from Hugging Face's files, trained on under FSDP2 on 2 and then 3 ranks."""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from steplens import checkpoint
from tests.checkpoint import scenarios

CONFIG = Qwen3MoeConfig(
    vocab_size=50,
    hidden_size=16,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    num_experts=5,
    num_experts_per_tok=2,
    moe_intermediate_size=12,
    initializer_range=0.2,
    experts_implementation="eager",
)
STEPS = 4
SAVED_AFTER = 2


def train(model, optimizer, steps, rank=0, ranks=1):
    """The loss of each step, over a batch of six that the ranks share."""
    losses = []
    for step in steps:
        batch = torch.randint(50, (6, 24), generator=torch.Generator().manual_seed(step))
        tokens = batch.chunk(ranks)[rank]
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach() / ranks
        if ranks > 1:
            dist.all_reduce(total)
        losses.append(total.item())
    return losses


def sharded_job():
    model = Qwen3MoeForCausalLM(CONFIG)
    for module in (*model.model.layers, model):
        fully_shard(module)
    assert model.model.layers[0].mlp.experts.gate_up_proj.shape == (5, 24, 16)
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def expected(folder):
    return pytest.approx(json.loads((folder / "losses.json").read_text()), rel=1e-4)


def check_the_files_load_into_stacked_experts(folder, rank, ranks):
    model, optimizer = sharded_job()
    opened = checkpoint.open(folder / "hf")
    assert "model.layers.0.mlp.experts.4.up_proj.weight" in opened
    checkpoint.load(opened, model, tensor_map=checkpoint.TensorMap.for_model(folder / "hf", "hf"))
    losses = train(model, optimizer, range(SAVED_AFTER), rank, ranks)
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / f"job-{ranks}")
    assert losses + train(model, optimizer, range(SAVED_AFTER, STEPS), rank, ranks) == expected(
        folder
    )


def check_training_goes_on_from_torchtitans_layout(folder, rank, ranks):
    titan = folder / f"titan-{ranks}"
    if rank == 0:
        checkpoint.convert(
            folder / "job-2", titan, to="torchtitan", config=folder / "hf", sync=False
        )
    dist.barrier()
    model, optimizer = sharded_job()
    weights, moments = get_state_dict(model, optimizer)
    tensor_map = checkpoint.TensorMap.for_model(folder / "hf", "hf")
    checkpoint.load(titan, {"model": weights, "optimizer": moments}, tensor_map=tensor_map)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    earlier = json.loads((folder / "losses.json").read_text())[:SAVED_AFTER]
    assert earlier + train(model, optimizer, range(SAVED_AFTER, STEPS), rank, ranks) == expected(
        folder
    )


def check_transformers_opens_what_was_trained(folder, rank, ranks):
    if rank == 0:
        out = folder / f"served-{ranks}"
        checkpoint.convert(folder / f"job-{ranks}", out, to="hf", config=folder / "hf", sync=False)
        model, found = Qwen3MoeForCausalLM.from_pretrained(
            out, experts_implementation="eager", output_loading_info=True
        )
        assert not any(found.values())
        (loss,) = train(model, torch.optim.SGD(model.parameters()), [SAVED_AFTER])
        assert loss == pytest.approx(expected(folder).expected[SAVED_AFTER], rel=1e-4)


def unsharded(rank, ranks, folder):
    torch.manual_seed(0)
    model = Qwen3MoeForCausalLM(CONFIG)
    model.save_pretrained(folder / "hf")
    losses = train(model, torch.optim.Adam(model.parameters(), lr=0.01), range(STEPS))
    (folder / "losses.json").write_text(json.dumps(losses))


def main(rank, ranks, folder):
    meeting = f"file://{folder}/meeting{ranks}"
    dist.init_process_group("gloo", meeting, timedelta(seconds=120), world_size=ranks, rank=rank)
    checks = [check for name, check in globals().items() if name.startswith("check_")]
    scenarios.run(checks, folder, f"{ranks}-{rank}", rank, ranks)
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    # Autograd's threads do not survive a fork, so this process itself trains nothing.
    scenarios.fork(unsharded, 1, Path(sys.argv[1]))
    for count in (2, 3):
        scenarios.fork(main, count, Path(sys.argv[1]))
