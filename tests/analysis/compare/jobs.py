"""Small simulated jobs to compare. Times are microseconds."""

import numpy as np

from tests import traces
from tests.machine import ELEMENTWISE, Rank, repeated, shapes, write_job

FILL = "void at::native::vectorized_elementwise_kernel<4, at::native::FillFunctor<float> >(int)"


def model(rank, mm=3000, layers=3, rows=512, kernel=None):
    """The GPU sets the pace."""
    for _ in range(layers):
        rank.op(mm, args=shapes([rows, 64], [64, 64]), **({"kernel": kernel} if kernel else {}))
        rank.op(500, "aten::mul", ELEMENTWISE, shapes([512, 64]))


def job(program=model, steps=4, **changes):
    return repeated(lambda rank: (program(rank, **changes), rank.sync()), steps)


def with_lengths(lengths):
    """A GPU job whose steps take about this long."""
    remaining = iter(lengths)
    return repeated(lambda rank: (rank.op(round(next(remaining))), rank.sync()), len(lengths))


def noisy(seed, steps=30, length=100_000, noise=0.01):
    return length * (1 + noise * np.random.default_rng(seed).normal(size=steps))


def cpu_job(slowdowns, seed=0, steps=10):
    """Twenty different ops on the host. `slowdowns` gives each one's factor by its number."""
    rng = np.random.default_rng(seed)
    events = []
    now = 0
    for number in range(steps):
        start = now
        for at in range(20):
            length = round((100 + 40 * at) * slowdowns(at) * (1 + 0.01 * rng.normal()))
            events.append(traces.op(f"aten::op{at}", now + 1, length))
            now += length + 2
        events.append(traces.step(number, start, now - start))
    return events


def saved(folder, job):
    if isinstance(job, Rank) or isinstance(job[0], Rank):
        return write_job(folder, job if isinstance(job, list) else [job])
    return traces.write(folder / "trace.json", job)
