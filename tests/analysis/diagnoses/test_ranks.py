"""Communication and ranks, on simulated GPUs."""

import pytest

import steplens
from tests import traces
from tests.analysis.test_distributed import SKEWS, data_parallel, on_rank_1, two_by_four
from tests.machine import COMPUTE, Rank, collective, repeated_on, shapes, together, write_job
from tests.traces import US

pytestmark = pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")
RANK_KINDS = {"straggler", "slow_gpu", "uneven_work"}


def gain(faulty, fixed):
    return pytest.approx(faulty[0].mean_step_ns - fixed[0].mean_step_ns, rel=0.1)


def buckets(overlap, transfer=900, late=0):
    def program(ranks):
        ranks[1].load(late)
        with together(ranks, Rank.backward):
            for _ in range(20):
                for rank in ranks:
                    rank.op(1000)
                stream = collective(ranks, transfer, 40_000_000, wait=not overlap)
        for rank in ranks:
            rank.wait_stream(COMPUTE, stream)

    return repeated_on(4, program)


def test_exposed_communication(findings):
    found = findings(buckets(overlap=False), skews=SKEWS)
    assert list(found) == ["exposed_communication"]
    assert found["exposed_communication"]["recoverable_ns"] == gain(buckets(False), buckets(True))


def test_waiting_for_a_late_rank_is_not_exposed_communication(findings):
    found = findings(buckets(overlap=True, transfer=300, late=30_000))
    assert set(found) == {"straggler", "loader_stall"} and found["loader_stall"]["ranks"] == [1]


def test_a_straggler_but_not_a_clock_offset(findings):
    faulty = repeated_on(4, data_parallel(**on_rank_1(lambda rank: rank.idle(5000))))
    healthy = repeated_on(4, data_parallel())
    kind, found = next(iter(findings(faulty, skews=SKEWS).items()))
    assert (kind, found["ranks"], found["recoverable_ns"]) == (
        "straggler",
        [1],
        gain(faulty, healthy),
    )
    assert not findings(healthy, skews=SKEWS).keys() & RANK_KINDS


def test_a_slow_gpu_among_many_ranks(findings):
    def job(slowdown):
        return repeated_on(40, data_parallel(speed=lambda r: slowdown if r.number == 37 else 1))

    found = findings(job(1.3))
    assert found.keys() & RANK_KINDS == {"slow_gpu"}
    assert found["slow_gpu"]["title"] == "Rank 37's GPU runs the same kernels 1.30× slower"
    assert found["slow_gpu"]["recoverable_ns"] == gain(job(1.3), job(1))


def test_kernels_slowed_by_overlapping_a_collective_are_no_slow_gpu(findings):
    def program(ranks):
        for rank in ranks:
            rank.op(2000, "first")
        collective(ranks[:2], 5000, group="side", wait=False)
        for rank in ranks:
            rank.op(5200 if rank.number == 1 else 4000, "second")
        collective(ranks, 100)

    assert "slow_gpu" not in findings(repeated_on(4, program))


def by_length(length):
    def program(ranks):
        for rank in ranks:
            rank.op(length(rank) * 4, args=shapes([length(rank), 512], [512, 512]))
        collective(ranks, 50)

    return repeated_on(4, program, steps=8)


def test_uneven_work_moves_between_ranks(findings):
    faulty = by_length(lambda rank: 2200 if rank.steps % 4 == rank.number else 1000)
    found = findings(faulty)
    assert list(found) == ["uneven_work"]
    assert found["uneven_work"]["recoverable_ns"] == gain(faulty, by_length(lambda rank: 1300))


def test_noise_and_a_log_line_on_one_rank_are_no_uneven_work(findings):
    def program(ranks):
        for rank in ranks:
            rank.op(2200 if rank.steps % 4 == rank.number else 1000, args=shapes([8, 8], [8, 8]))
            if rank.number == rank.steps % 2:
                rank.op(2, "aten::sum", "reduce_kernel")
        collective(ranks, 100)

    assert "uneven_work" not in findings(repeated_on(4, program, steps=8))


def test_one_rank_with_longer_sequences_is_uneven_work_and_no_slow_gpu(findings):
    found = findings(by_length(lambda rank: 2200 if rank.number == 2 else 1000))
    assert list(found) == ["uneven_work"] and found["uneven_work"]["ranks"] == [2]


def test_a_slow_link_against_like_groups(findings):
    def job(slow):
        return repeated_on(
            8, two_by_four(transfer=lambda members: slow if members[0].number == 2 else 500)
        )

    found = findings(job(2000))["slow_link"]
    assert "group t2" in found["title"] and found["recoverable_ns"] == gain(job(2000), job(500))
    assert "slow_link" not in findings(job(500))


@pytest.mark.parametrize(
    ("size", "present", "fires"), [(10**6, 4, False), (10**7, 4, True), (10**7, 3, False)]
)
def test_a_slow_link_needs_large_messages_and_all_ranks(findings, size, present, fires):
    ranks = repeated_on(4, lambda ranks: collective(ranks, 20_000, size))
    assert ("slow_link" in findings(ranks[:present], world_size=4)) == fires


@pytest.mark.parametrize(
    ("count", "size", "fires"), [(300, 4096, True), (300, 4 * 10**6, False), (20, 4096, False)]
)
def test_tiny_collectives(findings, count, size, fires):
    def program(ranks, count=count):
        for rank in ranks:
            rank.op(3000)
        for _ in range(count):
            collective(ranks, 30, size)

    found = findings(repeated_on(2, program, steps=2))
    assert ("tiny_collectives" in found) == fires
    if fires:
        fixed = repeated_on(2, lambda ranks: program(ranks, 30), steps=2)
        assert found["tiny_collectives"]["recoverable_ns"] == gain(
            repeated_on(2, program, 2), fixed
        )


def accumulating(reduces, node="torch::autograd::AccumulateGrad", name="allreduce"):
    def program(ranks):
        for microbatch in range(4):
            with together(ranks, lambda rank: rank.annotation("DistributedDataParallel.forward")):
                for rank in ranks:
                    rank.op(1000)
            with together(ranks, lambda rank: rank.backward("torch::autograd::AccumulateGrad")):
                for rank in ranks:
                    rank.op(2000)
            if reduces(microbatch):
                with together(ranks, lambda rank: rank.backward(node)):
                    collective(ranks, 1500, name=name)
        with together(ranks, lambda rank: rank.annotation("Optimizer.step#SGD.step")):
            pass

    return repeated_on(2, program)


def test_sync_on_every_microbatch(findings):
    kind, always = "sync_on_every_microbatch", lambda microbatch: True
    faulty, fixed = accumulating(always), accumulating(lambda microbatch: microbatch == 3)
    assert next(iter(findings(faulty))) == kind
    assert findings(faulty)[kind]["recoverable_ns"] == gain(faulty, fixed)
    assert kind not in findings(fixed)
    assert kind not in findings(accumulating(always, name="_reduce_scatter_base"))
    assert kind not in findings(accumulating(always, node="TensorParallelBackward"))


def gpipe(microbatches, cost=lambda rank: 1):
    def program(ranks):
        for order in (ranks, ranks[::-1]):
            for _ in range(microbatches):
                for stage, following in zip(order, [*order[1:], None], strict=True):
                    stage.op(8000 * cost(stage) / microbatches)
                    if following:
                        link = f"link{min(stage.number, following.number)}"
                        collective([stage, following], 10, name="send", group=link)

    return repeated_on(4, program)


def test_a_pipeline_bubble_but_not_one_heavy_stage(findings):
    found = findings(gpipe(4))
    assert list(found) == ["pipeline_bubble"]
    assert found["pipeline_bubble"]["recoverable_ns"] == gain(gpipe(4), gpipe(8))
    assert found["pipeline_bubble"]["recoverable_ns"] > 5000 * US
    faulty = gpipe(8, cost=lambda rank: 6 if rank.number == 1 else 1)
    found = findings(faulty)
    assert list(found) == ["heavy_stage"] and "stage 1" in found["heavy_stage"]["title"]
    assert found["heavy_stage"]["recoverable_ns"] == gain(faulty, gpipe(8, lambda rank: 9 / 4))


def test_the_middle_stages_of_a_pipeline_differ(open_ranks):
    assert open_ranks(gpipe(2)).ranks()["stage"].to_list() == [0, 1, 2, 3]


def test_a_gpu_that_throttles_in_some_steps(findings):
    def job(slowdown):
        def speed(rank):
            return slowdown if rank.number == 2 and rank.steps % 4 else 1

        return repeated_on(4, data_parallel(speed=speed), steps=12)

    assert findings(job(2))["slow_gpu"]["recoverable_ns"] == gain(job(2), job(1))


def test_waiting_that_no_rule_explains_is_pointed_out(tmp_path, cli):
    program = data_parallel(speed=lambda rank: 3 if rank.steps % 4 == rank.number else 1, size=8)
    folder = write_job(tmp_path / "job", repeated_on(4, program, steps=8))
    assert "unexplained" in {
        note["kind"] for note in cli("diagnose", folder, "--json").json["notes"]
    }
    assert "still wait for each other" in cli("ranks", folder).out


@pytest.mark.parametrize("late", [5_000, 30_000, 900_000])
@pytest.mark.parametrize("count", [2, 4])
def test_no_gain_or_cost_exceeds_the_step(tmp_path, count, late):
    """The late rank's capture is only its own short collective."""
    for rank in range(count):
        start = late if rank == 1 else 0
        events = [traces.kernel(traces.ALL_REDUCE, 1000 + start, late + 100 - start)]
        traces.write(tmp_path / f"rank{rank}.json", events, rank=rank, world_size=count)
    run = steplens.open(tmp_path)
    assert all(0 <= share <= 1 for share in run.diagnose().findings["share"])
    assert run.stragglers()["cost_ns"].to_list() == [late * 1000]
