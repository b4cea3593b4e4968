"""Loops that mark nothing, and the trainers."""

import os
import pickle
import re
import subprocess
import sys
import time
from dataclasses import make_dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import steplens
from steplens.monitor import Monitor, lightning_callback, trainer_callback
from steplens.monitor.job import read_job
from steplens.record.hooks import CallCycle
from tests.monitor.folders import MS
from tests.monitor.jobs import launcher, logged, needs_jax, needs_torch, running, script, seen

pytestmark = pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")


def test_pytorchs_phases_are_found_and_it_is_left_as_it_was(tmp_path, tick):
    torch = pytest.importorskip("torch")
    weight, original = torch.ones(1, requires_grad=True), torch.autograd.backward
    weight.register_hook(lambda _: tick(5))
    optimizer = torch.optim.SGD([weight], lr=0.5)
    optimizer.register_step_pre_hook(lambda *_: tick(2))
    loader = torch.utils.data.DataLoader(range(8), collate_fn=lambda batch: tick(3) or batch[0])
    with Monitor(tmp_path, framework="torch"):
        for batch in loader:
            tick(4)
            (weight * batch).sum().backward()
            tick(1)
            if batch % 2:
                optimizer.step()
                optimizer.zero_grad()
    steps = steplens.open(tmp_path).steps()
    columns = ("step", "input_ns", "forward_ns", "backward_ns", "optimizer_ns", "other_ns")
    assert steps[columns].rows() == [(n, 6 * MS, 8 * MS, 10 * MS, 2 * MS, 2 * MS) for n in (2, 3)]
    assert weight.item() == 1 - 0.5 * sum(range(8)) and torch.autograd.backward is original


def test_a_compiled_model_and_optimizer_do_not_break_or_recompile(tmp_path):
    torch = pytest.importorskip("torch")
    graphs, model = [], torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def step():
        model(torch.ones(4)).sum().backward()
        optimizer.step()

    with Monitor(tmp_path, framework="torch") as monitor:
        counts = [(step(), monitor.step(), len(graphs))[2] for _ in range(6)]
    assert counts[1] == counts[-1] > 0 and len(logged(tmp_path)) == 6


@needs_jax
def test_an_unchanged_jax_job_is_timed_and_captured(tmp_path):
    text = """
import time, jax, jax.numpy as jnp
update, w = jax.jit(lambda w: jnp.tanh(w @ w)), jnp.eye(32)
while True:
    w = update(w)
    time.sleep(0.02)
"""
    with running(tmp_path, text, [*launcher(patience_seconds=0.3, slowdown=1000), sys.executable]):
        job = seen(tmp_path / "monitoring", lambda job: job.captures and job.captures[0].report)
    first = job.captures[0].first_step
    assert steplens.open(job.captures[0].folder).steps()["step"].to_list() == list(
        range(first, first + 5)
    )
    assert job.step_ns > 20 * MS


def test_lightning(tmp_path):
    lightning, torch = pytest.importorskip("lightning"), pytest.importorskip("torch")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            time.sleep(0.02)
            return self.layer(batch["x"]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    callback = pickle.loads(pickle.dumps(lightning_callback(tmp_path, captures=0)))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, callbacks=[callback], **quiet
    )
    trainer.fit(Model(), torch.utils.data.DataLoader([{"x": torch.ones(4)}] * 22, batch_size=3))
    assert [(line["step"], line["samples"]) for line in logged(tmp_path)] == [
        (0, 6),
        (1, 6),
        (2, 6),
        (3, 4),
    ]
    assert steplens.open(tmp_path).steps()["forward_ns"].min() > 40 * MS
    assert read_job(tmp_path).state == "finished"


def test_the_hugging_face_trainer(tmp_path):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    pytest.importorskip("accelerate")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, n_positions=8)
    arguments = transformers.TrainingArguments(
        *(tmp_path / "model",),
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        include_num_input_tokens_seen="all",
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 24
    callbacks = [trainer_callback(tmp_path, captures=0)]
    model = transformers.GPT2LMHeadModel(config)
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks).train()
    lines = logged(tmp_path)
    assert [(each["step"], each["samples"], each["tokens"]) for each in lines] == [
        (n, 6, 48) for n in range(4)
    ]
    assert {"input", "forward", "backward", "optimizer"} < {name for name, _ in lines[1]["phases"]}


@pytest.mark.parametrize(
    ("layout", "of_model", "deepspeed", "copies"),
    [
        ({"tp_size": 2}, None, {}, 2),
        ({}, 2, {}, 2),
        ({}, None, {"tensor_parallel": {"autotp_size": 2}}, 2),
        ({"cp_size": 2}, None, {}, 1),
    ],
)
def test_ranks_that_share_a_batch_add_up_to_the_job(
    tmp_path, monkeypatch, layout, of_model, deepspeed, copies
):
    """Two pairs of ranks, each pair with 3 samples of 8 tokens."""
    pytest.importorskip("torch")
    accelerator = SimpleNamespace(parallelism_config=SimpleNamespace(**layout))
    stand_in = SimpleNamespace(AcceleratorState=lambda: accelerator, TrainerCallback=object)
    for name in ("accelerate.state", "transformers"):
        monkeypatch.setitem(sys.modules, name, stand_in)
    args = SimpleNamespace(world_size=4, gradient_accumulation_steps=1)
    args.hf_deepspeed_config = SimpleNamespace(config=deepspeed)
    lines = []
    for args.process_index in range(4):
        callback = trainer_callback(folder := tmp_path / str(args.process_index), captures=0)
        state = SimpleNamespace(global_step=0, num_input_tokens_seen=0, train_batch_size=3)
        callback.on_train_begin(args, state, None, model=SimpleNamespace(tp_size=of_model))
        state.num_input_tokens_seen = 48 * copies
        callback.on_step_end(args, state, None)
        callback.on_train_end(args, state, None)
        lines += logged(folder)
    assert [sum(line[what] for line in lines) for what in ("samples", "tokens")] == [6, 48]


@needs_torch
def test_the_example_in_the_docs(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "monitoring.md").read_text("utf-8")
    assert (
        script(tmp_path, "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))).returncode
        == 0
    )
    commands = "\n".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shown = subprocess.check_output(
        ["bash", "-ec", commands], cwd=tmp_path, env=os.environ | {"PATH": path}
    )
    assert shown.startswith(b"Finished after 50 steps")


@pytest.mark.parametrize(
    ("calls", "steps"), [("aaaabbbbbb", 10), ("ababab", 3), ("aaabababa", 6), ("aaabbabbab", 8)]
)
def test_steps_are_still_found_when_the_optimizers_change(calls, steps):
    cycle, optimizers = CallCycle(), {"a": object(), "b": object()}
    assert sum(cycle.record_call(optimizers[name]) for name in calls) == steps


def test_any_batch_is_counted_or_passed_over_and_an_evaluation_is_no_hang(tmp_path):
    pytest.importorskip("lightning")
    sparse = type("Sparse", (), {"ndim": 2, "size": 9, "shape": (5, 7)})()
    batches = [sparse, make_dataclass("Batch", ["x"])(np.ones((3, 2))), SimpleNamespace(ndim=1)]
    callback = lightning_callback(tmp_path, captures=0, hang_seconds=3, interval_seconds=0.02)
    callback.on_train_start(trainer := SimpleNamespace(global_step=0), None)
    for trainer.global_step, batch in enumerate(batches, 1):
        callback.on_train_batch_end(trainer, None, None, batch)
    for _ in range(35):
        time.sleep(0.1)
        callback.on_validation_batch_end(trainer, None, None, None, 0)
    state = read_job(tmp_path).state
    callback.on_train_end(trainer, None)
    assert state == "evaluating" and [line.get("samples") for line in logged(tmp_path)] == [
        5,
        3,
        None,
    ]
