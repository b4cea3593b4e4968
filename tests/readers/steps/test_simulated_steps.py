"""Random jobs on a simulated GPU. What steplens finds is held against what the simulation did."""

import itertools
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import mean, median_low

import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

import steplens
from tests import machine, traces
from tests.traces import US

MARKERS = {
    "profiler": "ProfilerStep#{}",
    "user": "train_step",
    "numbered": "iteration {}",
    "engine": "execute_context_0(0)_generation_{}(8)",
    "optimizer": None,
    "none": None,
}
_folders = itertools.count()


@dataclass(frozen=True)
class Job:
    marker: str
    ranks: int
    steps: int
    layers: int
    kernel_us: int
    between_us: int
    """The host's work between two markers."""
    syncs: bool
    older_us: int
    late_us: int
    """How much later than the others the last rank starts."""
    pause_after: int | None
    cut: bool
    """One more rank's file stops in its first step."""


jobs = st.builds(
    Job,
    marker=st.sampled_from(list(MARKERS)),
    ranks=st.integers(1, 3),
    steps=st.integers(6, 9),
    layers=st.integers(2, 6),
    kernel_us=st.sampled_from([3, 200, 900]),
    between_us=st.sampled_from([0, 150, 4000]),
    syncs=st.booleans(),
    older_us=st.sampled_from([0, 0, 70_000]),
    late_us=st.sampled_from([0, 0, 300_000]),
    pause_after=st.none() | st.integers(1, 3),
    cut=st.booleans(),
)
PAUSE_US = 500_000


@dataclass
class Truth:
    """Of the first rank, in microseconds."""

    ends: list[int] = field(default_factory=list)
    """When all of each step was over, on the host and on the device."""
    compute_us: int = 0

    def typical_us(self, job):
        lengths = [b - a for a, b in pairwise(self.ends)]
        if job.pause_after:
            lengths[job.pause_after] -= PAUSE_US
        middle = median_low(lengths)
        return mean(length for length in lengths if abs(length / middle - 1) < 0.15)


def run_step(job, ranks):
    for rank in ranks:
        rank.op(job.kernel_us, "aten::embedding", "indexSelectLargeIndex")
        for _ in range(job.layers):
            rank.op(job.kernel_us, "aten::mm")
            rank.op(job.kernel_us, "aten::gelu", machine.ELEMENTWISE)
        rank.op(job.kernel_us, "aten::cross_entropy_loss", "nll_loss_forward")
        for _ in range(job.layers if job.marker != "engine" else 0):
            with rank.backward():
                rank.op(job.kernel_us, "aten::mm")
    if len(ranks) > 1:
        machine.collective(ranks, 100)
    for rank in ranks:
        if job.marker == "optimizer":
            with rank.annotation("Optimizer.step#SGD.step"):
                rank.op(job.kernel_us, "aten::_foreach_add_", machine.ELEMENTWISE)
        else:
            rank.op(job.kernel_us, "aten::add_", machine.ELEMENTWISE)
        if job.syncs:
            rank.sync()


def simulate(job):
    ranks, truth = [machine.Rank(n) for n in range(job.ranks + job.cut)], Truth()
    for rank in ranks if job.older_us else ():
        rank.events.append(traces.kernel("older", 900, job.older_us))
        rank.free_at[machine.COMPUTE] = 900 + job.older_us
    ranks[-1].idle(job.late_us)
    for number in range(job.steps):
        name = MARKERS[job.marker]
        marked = ranks if name else []
        with machine.together(marked, lambda r: r.annotation(name.format(number))):  # noqa: B023
            run_step(job, ranks)
        for rank in ranks if job.between_us else ():
            with rank.span("aten::stack"):
                rank.idle(job.between_us)
        truth.ends.append(max(ranks[0].now, *ranks[0].free_at.values()))
        for rank in ranks if number == job.pause_after else ():
            rank.sync()
            rank.idle(PAUSE_US)
    backward = job.layers if job.marker != "engine" else 0
    truth.compute_us = (3 + 2 * job.layers + backward) * job.kernel_us
    return ranks, truth


def opened(job, ranks, folder):
    machine.write_job(folder, ranks)
    if job.cut:
        path = folder / f"rank{job.ranks}.json"
        text = path.read_text()
        path.write_text(text[: text.index("aten::gelu")])
    return steplens.open(folder)


@settings(max_examples=80)
@given(jobs)
def test_steps_agree_with_the_simulation_and_every_command_with_the_steps(tmp_path, job):
    note(job)
    ranks, truth = simulate(job)
    run = opened(job, ranks, tmp_path / str(next(_folders)))
    rows = run.steps(rank=0)
    steps = rows.drop_nulls("step")
    assert len(steps) == job.steps and steps["complete"].all()
    assert len(rows) - len(steps) == (job.pause_after is not None)
    assert steps["compute_ns"].to_list() == [truth.compute_us * US] * job.steps
    # No time lies between rows, and none of the older work's is in them.
    assert (rows["start_ns"] + rows["duration_ns"])[:-1].equals(rows["start_ns"][1:])
    assert rows["start_ns"][0] >= job.older_us * US

    summary = run.summary()
    if job.cut:
        assert summary.ranks["step_ns"][-1] is None and "is incomplete" in repr(summary)
    # A host that a late rank or older work put far ahead has no steady pace until it is caught.
    is_steady = job.syncs or job.between_us < 1000 or not (job.late_us or job.older_us)
    step_ns = summary.kinds["step_ns"][0]
    if is_steady:
        assert step_ns == pytest.approx(truth.typical_us(job) * US, rel=0.04, abs=12 * US)
        compared = steplens.compare(run, run).old_step_ns
        assert compared == pytest.approx(step_ns, rel=0.16)
    for findings in (summary.findings, run.diagnose().findings):
        assert (findings["recoverable_ns"] <= step_ns).all() and (findings["share"] <= 1).all()
    if truth.compute_us * US > 0.9 * step_ns:
        assert run.path(by="kind").filter(kind="host")["share"].sum() < 0.3
    said = [line for line in repr(summary).splitlines() if line.startswith(("note:", "warning:"))]
    assert len(said) <= 3
