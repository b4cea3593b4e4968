"""Whatever a trace repeats and however its markers lie, its steps tile time and can be saved."""

import random

import pytest

import steplens
from tests.traces import LOADER, annotation, frame, kernel, launch, op, write

RANGES = [
    *("ProfilerStep#{}", "step {}", "train_step", "val_step", "step", "step[DECODE bs={}]"),
    *("Optimizer.step#SGD.step", "optimizer", "forward", "backward", LOADER, "PjitFunction(f)"),
]
OPS = ["aten::mm", "aten::embedding", "aten::mse_loss", "MmBackward0", "aten::item", "layer_norm"]


def random_loops(rng):
    """A few loops of random bodies, with events dropped and breaks between some repeats."""
    events, now, free, repeat = [], 0, 0, 0
    for _ in range(rng.randint(1, 4)):
        body = [
            (rng.choice("aaookkgum"), rng.choice(RANGES), rng.choice(OPS), rng.choice([0, 10, 900]))
            for _ in range(rng.randint(1, 7))
        ]
        for _ in range(rng.choice([1, 2, 3, 6, 25])):
            repeat += 1
            for sort, label, name, length in (each for each in body if rng.random() > 0.03):
                if sort in "kg":
                    call = "cudaGraphLaunch" if sort == "g" else "cudaLaunchKernel"
                    free = max(free, now) + length
                    number = len(events) + 1
                    events += [
                        launch(number, now, 1, call),
                        kernel(name, free - length, length, number),
                    ]
                else:
                    make = {"a": annotation, "o": op, "u": kernel, "m": frame}[sort]
                    text = {"a": label.format(repeat), "m": f"nn.Module: {name}"}.get(sort, name)
                    events.append(make(text, now, length))
                now += rng.choice([0, length, length + 5])
            now += 50_000 * (rng.random() < 0.1)
    return [*events, op("aten::empty", now, 1)]


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_steps_tile_time(tmp_path, first):
    for seed in range(first, first + 40):
        run = steplens.open(write(tmp_path / f"{seed}.json", random_loops(random.Random(seed))))
        rows = run.table("steps")
        for start, end in (("start_ns", "end_ns"), ("host_start_ns", "host_end_ns")):
            assert (rows[start] <= rows[end]).all(), seed
            assert rows[end][:-1].equals(rows[start][1:]), seed
        assert rows["step"].drop_nulls().is_unique().all(), seed
        assert (rows["step"].is_null() == rows["kind"].eq_missing("pause")).all(), seed
        if seed % 10 == 0:
            assert steplens.open(run.export(tmp_path / f"saved{seed}")).table("steps").equals(rows)
