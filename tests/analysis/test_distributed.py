"""`comm` and `ranks`, on simulated jobs whose faults and clocks are known."""

import random

import pytest

import steplens
from tests.machine import ELEMENTWISE, Rank, collective, repeated_on, shapes, together, write_job
from tests.traces import ALL_REDUCE, US, kernel, training, write

pytestmark = pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")
MS = 1000 * US
SKEWS = [0, 2_500_000, -800, 40, 999_000, -3, 70_000, -41_000]


def named(run):
    return run.stragglers().select("rank", "cause").rows()


def data_parallel(before=lambda rank: None, speed=lambda rank: 1, **options):
    def program(ranks):
        for rank in ranks:
            rank.load(100)
            before(rank)
            rank.op(4000 * speed(rank), args=shapes([512, 512], [512, 512]))
        with together(ranks, lambda rank: rank.backward()):
            for rank in ranks:
                rank.op(6000 * speed(rank), args=shapes([512, 1024], [1024, 512]))
            collective(ranks, 1000, **options)

    return program


def two_by_four(speed=lambda rank: 1, transfer=lambda members: 1000, about=("", "")):
    """Tensor-parallel pairs inside data-parallel fours."""

    def program(ranks):
        for _ in range(3):
            for rank in ranks:
                rank.op(2000 * speed(rank))
            for first in range(0, 8, 2):
                pair = ranks[first : first + 2]
                collective(pair, transfer(pair), 16_000_000, group=f"t{first}", about=about[0])
        with together(ranks, lambda rank: rank.backward()):
            for first in range(2):
                four = ranks[first::2]
                collective(four, transfer(four), 64_000_000, group=f"d{first}", about=about[1])

    return program


def pipelines(cost, microbatches=4):
    """Two pipelines of two stages: ranks 0 and 1 feed 2 and 3."""

    def program(ranks):
        for first, second in (ranks[0::2], ranks[1::2]):
            for source, target in ((first, second), (second, first)):
                for _ in range(microbatches):
                    source.op(cost(source))
                    collective([source, target], 20, name="send", group=f"p{first.number}")
                    target.op(cost(target))
        with together(ranks, lambda rank: rank.backward()):
            collective(ranks[:2], 200, group="d0")
            collective(ranks[2:], 200, group="d1")
        collective(ranks, 10, 4, group="world")

    return program


@pytest.mark.parametrize("skew", [0, 1_000_000])
def test_the_late_rank_has_the_shortest_collective(tmp_path, skew):
    for rank in range(4):
        start, length = (30_000, 5_000) if rank == 2 else (0, 35_000)
        events = [kernel(ALL_REDUCE, 1000 + start + skew * rank, length)]
        write(tmp_path / f"rank{rank}.json", events, rank=rank, world_size=4)
    run = steplens.open(tmp_path)
    assert run.stragglers().select("rank", "cost_ns").rows() == [(2, 30 * MS)]
    assert run.comm().select("wait_ns", "transfer_ns").rows() == [(30 * MS, 5 * MS)]
    rows = run.ranks()
    assert rows["wait_ns"].to_list() == [30 * MS, 30 * MS, 0, 30 * MS]
    assert rows["clock_offset_ns"].to_list() == [skew * US * rank for rank in range(4)]
    assert run.diagnose().findings.select("kind", "recoverable_ns").row(0) == ("straggler", 30 * MS)


def test_skewed_clocks_are_found_and_blame_nobody(open_ranks):
    run = open_ranks(repeated_on(8, two_by_four()), skews=SKEWS)
    assert run.ranks()["clock_offset_ns"].to_list() == [skew * US for skew in SKEWS]
    assert run.ranks()["clock_error_ns"].max() == 0
    assert named(run) == []


def test_the_stated_clock_error_covers_the_true_one(tmp_path):
    noise, covered = random.Random(1), 0
    for rank in range(21):
        ends = (10_000 * n + 500 * rank + noise.gauss(0, 30) * bool(rank) for n in range(1, 31))
        events = [kernel(ALL_REDUCE, end - 2000, 2000) for end in ends]
        write(tmp_path / f"rank{rank}.json", events, rank=rank, world_size=21)
    for row in steplens.open(tmp_path).ranks().to_dicts()[1:]:
        covered += abs(row["clock_offset_ns"] - 500 * US * row["rank"]) <= row["clock_error_ns"]
        assert 0 < row["clock_error_ns"] < 30 * US
    assert covered >= 18


def test_noise_almost_never_names_a_rank(open_ranks):
    noise = random.Random(0)
    program = data_parallel(speed=lambda rank: noise.uniform(0.85, 1.15))
    jobs = (repeated_on(2 + number % 3, program, steps=3 + number % 8) for number in range(40))
    # The stated rate of false alarms is 1 in 500.
    assert sum(bool(named(open_ranks(job))) for job in jobs) <= 1


def test_a_small_steady_delay_stands_out_of_noise(open_ranks):
    noise = random.Random(0)
    program = data_parallel(speed=lambda r: noise.gauss(1.05 if r.number == 5 else 1, 0.01))
    assert [rank for rank, _ in named(open_ranks(repeated_on(8, program, steps=5)))] == [5]


def test_a_profiler_that_starts_late_is_no_straggler(open_ranks):
    ranks = [Rank(number) for number in range(4)]
    ranks[1].idle(20_000)
    with together(ranks):
        data_parallel()(ranks)
    assert named(open_ranks(ranks)) == []


def test_a_late_profiler_is_no_straggler_without_step_markers(open_ranks):
    ranks = [Rank(number) for number in range(4)]
    ranks[1].idle(200_000)
    data_parallel()(ranks)
    assert named(open_ranks(ranks)) == []


@pytest.mark.parametrize("slow", [None, 2])
def test_the_wait_for_a_late_profiler_is_in_no_figure_per_step(open_ranks, slow):
    ranks = [Rank(number) for number in range(4)]
    for step in range(6):
        with together(ranks):
            ranks[1].idle(0 if step else 2_000_000)
            data_parallel(speed=lambda rank: 1.3 if rank.number == slow else 1)(ranks)
            for rank in ranks:
                rank.sync()
    run = open_ranks(ranks)
    costs = run.stragglers()["rank", "cost_ns"].rows()
    assert costs == ([(slow, pytest.approx(3 * MS, rel=0.02))] if slow else [])
    assert run.ranks()["wait_ns"].max() == pytest.approx(3 * MS if slow else 0, abs=0.1 * MS)


@pytest.mark.parametrize("buckets", [1, 30])
@pytest.mark.parametrize("delays", [(0, 0, 0, 5000), (0, 900, 2000, 6000), (0, 9000, 100, 30_000)])
def test_coming_last_once_is_no_pattern(open_ranks, delays, buckets):
    def program(ranks):
        for rank in ranks:
            rank.op(4000 + delays[rank.number])
        for _ in range(buckets):
            for rank in ranks:
                rank.op(6000 / buckets)
            collective(ranks, 100, wait=False)
        for rank in ranks:
            rank.sync()

    run = open_ranks(repeated_on(4, program, steps=1))
    assert named(run) == []
    assert "straggler" not in run.diagnose().findings["kind"]


def test_a_rank_that_is_late_again_after_every_collective_of_one_step(open_ranks):
    def program(ranks):
        for _ in range(12):
            for rank in ranks:
                rank.op(1100 if rank.number == 3 else 1000)
            collective(ranks, 100)

    assert [rank for rank, _ in named(open_ranks(repeated_on(4, program, steps=1)))] == [3]


def test_chance_almost_never_names_a_rank_in_one_or_two_steps(open_ranks):
    noise = random.Random(0)
    program = data_parallel(speed=lambda rank: noise.uniform(0.85, 1.15))
    jobs = (repeated_on(2 + number % 3, program, steps=1 + number % 2) for number in range(40))
    assert sum(bool(named(open_ranks(job))) for job in jobs) <= 1


def test_transfer_is_unknown_while_a_rank_of_the_group_is_absent(open_ranks):
    run = open_ranks(repeated_on(4, data_parallel())[:2], world_size=4)
    unknown = ["wait_ns", "transfer_ns"]
    assert run.comm()[(*unknown, "bus_gb_s", "algorithm_gb_s")].rows() == [(None,) * 4]
    assert run.ranks()[unknown].rows() == [(None, None)] * 2


def on_rank_1(action):
    return {"before": lambda rank: action(rank) if rank.number == 1 else None}


def slow_calls(rank):
    for _ in range(30):
        rank.op(2, "aten::add", ELEMENTWISE, host=110 if rank.number == 1 else 10)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"speed": lambda rank: 1.3 if rank.number == 1 else 1}, "slow_device"),
        (on_rank_1(lambda rank: rank.op(3000, args=shapes([9, 512], [512, 512]))), "more_work"),
        (on_rank_1(lambda rank: rank.load(3000)), "input"),
        (on_rank_1(lambda rank: rank.idle(3000)), "host_pause"),
        ({"before": slow_calls}, "slow_host"),
    ],
)
@pytest.mark.parametrize("has_metadata", [True, False])
def test_each_cause_is_named(open_ranks, fault, cause, has_metadata):
    run = open_ranks(repeated_on(4, data_parallel(**fault, named=has_metadata)), skews=SKEWS)
    (row,) = run.stragglers().to_dicts()
    assert (row["rank"], row["cause"], row["last_share"]) == (1, cause, 1)
    assert (row["cost_ns"], row["extra_ns"]) == pytest.approx((3 * MS, 3 * MS), rel=0.02)
    slowdown = {"slow_device": pytest.approx(1.3, rel=0.01), "more_work": 1}.get(cause)
    assert row["slowdown"] == slowdown


def test_two_slow_ranks_are_both_named(open_ranks):
    program = data_parallel(speed=lambda rank: 1.3 if rank.number in (1, 6) else 1)
    assert named(open_ranks(repeated_on(8, program))) == [(1, "slow_device"), (6, "slow_device")]


def test_waits_are_followed_across_groups_to_their_origin(open_ranks):
    program = two_by_four(speed=lambda rank: 1.5 if rank.number == 5 else 1)
    run = open_ranks(repeated_on(8, program), skews=SKEWS)
    # Rank 4 is as late into its data-parallel group, but only because it waited for rank 5.
    assert named(run) == [(5, "slow_device")]
    assert run.stragglers()["cost_ns"][0] == pytest.approx(3 * MS, rel=0.01)


def test_the_rank_that_all_slow_groups_share_has_a_bad_link(open_ranks):
    def transfer(members):
        return 3000 if 3 in [rank.number for rank in members] else 500

    assert named(open_ranks(repeated_on(8, two_by_four(transfer=transfer)))) == [(3, "link")]


def test_a_heavy_stage_is_no_straggler(open_ranks):
    run = open_ranks(repeated_on(4, pipelines(lambda rank: 2000 if rank.number >= 2 else 500)))
    assert run.ranks()["stage"].to_list() == [0, 0, 1, 1]
    assert named(run) == []


@pytest.mark.parametrize("slow", range(4))
def test_a_slow_rank_in_a_pipeline_is_found_among_its_stage(open_ranks, slow):
    program = pipelines(lambda rank: 1500 if rank.number == slow else 1000)
    assert named(open_ranks(repeated_on(4, program), skews=SKEWS)) == [(slow, "slow_device")]


def test_some_of_the_ranks_work_and_say_what_is_unknown(tmp_path, cli):
    ranks = repeated_on(4, data_parallel(speed=lambda rank: 1.3 if rank.number == 1 else 1))
    for present, blamed in (([0, 1], [1]), ([0, 2, 3], [])):
        folder = write_job(tmp_path / str(present), [ranks[n] for n in present], world_size=4)
        answer = cli("ranks", folder, "--json").json
        assert [row["rank"] for row in answer["stragglers"]] == blamed
        assert {"waits_unknown", "ranks_missing"} <= {note["kind"] for note in answer["notes"]}
    alone = cli("comm", folder, "--rank", "0", "--json").json["rows"][0]
    assert (alone["wait_ns"], alone["transfer_ns"], alone["ranks_seen"]) == (None, None, 1)


def test_ranks_that_share_no_collective_have_no_offset(tmp_path, cli):
    ranks = repeated_on(8, two_by_four())
    answer = cli(
        "ranks", write_job(tmp_path / "j", [ranks[0], ranks[3]], world_size=8), "--json"
    ).json
    assert [row["clock_offset_ns"] for row in answer["rows"]] == [0, None]
    assert {"clocks_unaligned", "not_compared"} <= {note["kind"] for note in answer["notes"]}


def test_one_lost_collective_does_not_shift_the_pairing(open_ranks):
    def program(ranks):
        for _ in range(3):
            for rank in ranks:
                rank.op(2000)
            collective(ranks, 300)

    ranks = repeated_on(2, program)
    ranks[1].events.remove(next(e for e in ranks[1].events if e["name"].startswith("ncclDev")))
    run = open_ranks(ranks, skews=[0, 5000])
    assert run.ranks()["clock_offset_ns"].to_list() == [0, 5 * MS]
    assert run.comm()["wait_ns"].to_list() == [0]


def test_stated_numbers_pair_captures_that_began_at_different_steps(tmp_path):
    for rank, first in enumerate((0, 2)):
        events = [
            kernel(ALL_REDUCE, 10_000 * number, 100, args={"Seq": number})
            for number in range(first, first + 6)
        ]
        write(tmp_path / f"rank{rank}.json", events, rank=rank, world_size=2)
    assert steplens.open(tmp_path).ranks()["clock_offset_ns"].to_list() == [0, 0]


@pytest.mark.parametrize(
    ("name", "algorithm", "bus"),
    [
        # As nccl-tests defines them, for 8 MB from each of four ranks in 1 ms.
        ("allreduce", 8, 12),
        ("_allgather_base", 32, 24),
        ("_reduce_scatter_base", 8, 6),
        ("all_to_all", 8, 6),
        ("gather", 32, 24),
        ("scatter", 8, 6),
        ("reduce", 8, 8),
        ("broadcast", 8, 8),
    ],
)
def test_bandwidth_leaves_out_the_waiting(open_ranks, name, algorithm, bus):
    slow = {"speed": lambda rank: 1 + rank.number}
    run = open_ranks(repeated_on(4, data_parallel(**slow, name=name, size=8_000_000)))
    (row,) = run.comm().to_dicts()
    assert (row["algorithm_gb_s"], row["bus_gb_s"]) == pytest.approx((algorithm, bus))
    assert (row["calls"], row["bytes"], row["transfer_ns"]) == (4, 4e6 * algorithm, 4 * MS)
    assert (row["wait_ns"], row["exposed_share"]) == (4 * 30 * MS, pytest.approx(1))


@pytest.mark.parametrize(("header", "is_advised"), [({}, True), ({"record_shapes": 1}, False)])
def test_shapes_are_asked_for_only_if_they_were_off(tmp_path, cli, header, is_advised):
    trace = write(tmp_path / "trace.json", [kernel(ALL_REDUCE, 0, 100)], **header)
    notes = {note["kind"]: note["message"] for note in cli("comm", trace, "--json").json["notes"]}
    assert ("record_shapes=True" in notes["no_sizes"]) == is_advised


def test_exposed_share(open_ranks):
    def program(ranks):
        collective(ranks, 1000, wait=False)
        for rank in ranks:
            rank.op(750)

    share = open_ranks(repeated_on(2, program)).comm()["exposed_share"][0]
    assert share == pytest.approx(0.2, abs=0.01)


def test_roles_from_the_calls_and_from_descriptions(open_ranks):
    def roles(ranks):
        return {
            name[0]: role
            for name, role in open_ranks(ranks).comm(by="group")["group", "role"].rows()
        }

    assert roles(repeated_on(8, two_by_four())) == {"t": "tp", "d": "dp"}
    described = two_by_four(about=("mesh_cp", "DATA_PARALLEL_GROUP"))
    assert roles(repeated_on(8, described)) == {"t": "cp", "d": "dp"}
    assert roles(repeated_on(4, pipelines(lambda rank: 100))) == {"p": "pp", "d": "dp", "w": None}


def test_the_verdict_comes_first(tmp_path, cli):
    program = data_parallel(speed=lambda rank: 1.3 if rank.number == 1 else 1)
    lines = cli("ranks", write_job(tmp_path / "slow", repeated_on(4, program))).out.splitlines()
    assert lines[:2] == [
        "Rank 1 is last into 100% of its group's collectives, costing 3.00 ms a step.",
        "Its device runs the same work 1.30× slower.",
    ]
    healthy = cli("ranks", write_job(tmp_path / "well", repeated_on(4, data_parallel())))
    assert healthy.out.startswith("No one rank here is steadily late.")


def test_a_rank_without_the_chosen_step_does_not_make_it_inferred(tmp_path):
    for rank, steps in enumerate((3, 1)):
        write(tmp_path / f"rank{rank}.json", training(steps), rank=rank, world_size=2)
    run = steplens.open(tmp_path)
    assert ", 0 to 1 step, " in repr(run.summary(steps=run.steps()["step"].max()))
