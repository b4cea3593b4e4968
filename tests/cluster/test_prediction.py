import pytest

from steplens import SteplensError
from steplens import open as open_run
from steplens.api.operation import QueryLimits, RunContext
from steplens.cluster import Device, Hardware, predict
from steplens.cluster import commands as api
from steplens.core.progress import Progress
from tests import machine, traces
from tests.machine import shapes
from tests.readers.test_conformance import run_every_command

MS = 1_000_000
ADD = "void at::native::vectorized_elementwise_kernel<4, add>"
SQUARE = shapes([8192, 8192], [8192, 8192])


def sheet(tflops=100, gb_s=1000, **more):
    device = Device("X", gb_s, bf16_tflops=tflops, fp32_tflops=tflops / 10, family="x")
    return Hardware.of(device, link_gb_s=100, network_gb_s=10, **more)


def mixed(rank):
    """12 ms of arithmetic, 6 of memory traffic, and then 2 on the host."""
    rank.op(12_000, args=SQUARE)
    rank.op(6_000, "aten::add", ADD, SQUARE)
    rank.sync()
    rank.idle(2_000)


@pytest.fixture
def run(open_ranks):
    return open_ranks(machine.repeated(mixed))


def test_on_its_own_device_a_trace_keeps_its_time(run):
    found = predict(run, "A100-SXM-80GB", source="a100")
    measured = run.steps()["duration_ns"].median()
    assert found.low_ns == found.step_ns == found.high_ns == measured
    assert (found.device_busy_ns, found.modelled_share, found.limit) == (18 * MS, 1, "compute")


@pytest.mark.parametrize(("target", "ms"), [(sheet(tflops=200), 14), (sheet(gb_s=3000), 16)])
def test_each_category_of_work_follows_its_own_peak_and_the_host_stays(run, target, ms):
    found = predict(run, target, source=sheet())
    assert found.step_ns == pytest.approx(ms * MS, rel=0.01)
    assert found.device_busy_ns == pytest.approx((ms - 2) * MS, rel=0.01)
    assert found.low_ns < found.step_ns < found.high_ns
    assert found.break_even_price == pytest.approx(20 / ms, rel=0.01)


def test_the_predicted_run_is_what_a_faster_machine_would_have_traced(open_ranks):
    def job(matmul):
        def program(ranks):
            for rank in ranks:
                rank.load(500)
                rank.op(matmul * (1 + rank.number), args=SQUARE)
            machine.collective(ranks, 3_000)
            for rank in ranks:
                rank.item()

        return open_ranks(machine.repeated_on(2, program))

    predicted = predict(job(12_000), sheet(tflops=200), source=sheet()).run
    true = job(6_000)
    query = "select rank, name, start_ns, duration_ns from events order by rank, track, id"
    ours = predicted.sql(query)
    theirs = true.sql(query)
    assert ours["rank", "name"].equals(theirs["rank", "name"])
    for column in ("start_ns", "duration_ns"):
        assert ours[column].to_list() == pytest.approx(theirs[column], rel=0.01, abs=60_000)
    assert predicted.stragglers()["rank"].to_list() == [1]
    assert [note.kind for note in predicted.notes] == ["modelled"]


@pytest.mark.parametrize("name", ["predicted", "predicted.json.gz"])
def test_a_prediction_is_written_and_opens_in_every_command(cli, training_file, tmp_path, name):
    arguments = ("predict", training_file, "--on", "h200", "--source", "a100", "-o")
    assert cli(*arguments, tmp_path / name).code == 0
    run_every_command(cli, tmp_path / name, tmp_path, styles=[[]])
    assert "an estimate for H200-SXM" in cli("steps", tmp_path / name).out
    assert cli(tmp_path / name).out.startswith("Estimated typical step")
    assert open_run(tmp_path / name).table("devices")["name"].to_list() == ["H200-SXM"]
    assert "--overwrite" in cli(*arguments, tmp_path / name).err
    assert "nothing is written" in cli(*arguments[:1], traces.DEMO, *arguments[2:], "x").err


@pytest.mark.parametrize(
    ("peak", "target", "kind"),
    [
        (50, "h200", "more_memory"),
        (50, "l4", "does_not_fit"),
        # 24 GiB are 25.8 GB, of which 24.7 are usable.
        (25, "l4", "does_not_fit"),
        (None, "l4", "may_not_fit"),
    ],
)
def test_a_change_of_memory_is_noted(open_ranks, peak, target, kind):
    def program(rank):
        mixed(rank)
        if peak:
            rank.memory(1, 1024, peak * 10**9, peak * 10**9)

    notes = predict(open_ranks(machine.repeated(program)), target, source="h100").notes
    assert {note.kind for note in notes} & {"more_memory", "does_not_fit", "may_not_fit"} == {kind}


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("v100", ["V100-SXM-32GB has no bf16 peak, so those kernels are priced in fp16"]),
        ("p4", ["P4 has no bf16 peak, so those kernels keep their time"]),
        ("h200", []),
    ],
)
def test_a_precision_that_the_target_lacks_is_noted(run, target, expected):
    notes = predict(run, target, source="h100").notes
    assert [note.message.partition(";")[0] for note in notes if "bf16" in note.message] == expected


def test_a_faster_device_does_not_help_a_step_that_the_host_limits(open_ranks):
    def launching(rank):
        for _ in range(10):
            rank.op(100, "aten::add", ADD, SQUARE, host=500)

    found = predict(open_ranks(machine.repeated(launching)), sheet(400, 4000), source=sheet())
    assert found.step_ns == pytest.approx(found.measured_step_ns, rel=0.02)
    assert (found.limit, found.device_busy_ns) == ("host", pytest.approx(MS / 4, rel=0.05))
    assert found.notes[0].kind == "host_bound" and found.notes[0].level == "warning"


def test_one_shapeless_op_of_ten_is_bounded_counted_and_noted_once(open_ranks):
    def program(rank):
        for number in range(10):
            rank.op(12_000, args=SQUARE if number else None)
        rank.sync()

    found = predict(open_ranks(machine.repeated(program)), sheet(tflops=200), source=sheet())
    assert found.modelled_share == pytest.approx(0.9)
    assert found.step_ns == pytest.approx(60 * MS, rel=0.01) and found.high_ns > 66 * MS
    assert [n.message[:3] for n in found.notes if n.kind == "partly_modelled"] == ["10%"]


@pytest.fixture
def reducing(open_ranks):
    def program(ranks):
        for rank in ranks:
            rank.op(10_000, args=SQUARE)
        machine.collective(ranks, 40_000, size=4_000_000_000)

    return open_ranks(machine.repeated_on(2, program))


def test_links_and_data_parallel_size_change_only_collectives(reducing):
    def parts(target):
        return {
            row.kind: row.predicted_ns for row in predict(reducing, target, source=sheet()).rows
        }

    faster = parts(Hardware.of(sheet(), link_gb_s=200))
    assert faster["communication"] == pytest.approx(20 * MS, rel=0.01)
    assert faster["arithmetic"] == 10_050_000
    counts = [Hardware(**vars(sheet(per_node=1)) | {"count": count}) for count in (1, 2, 4)]
    alone, two, four = (parts(each)["communication"] for each in counts)
    # A ring sends 2 (r - 1) / r of the buffer.
    assert alone == 0 and four / two == pytest.approx(1.5, rel=0.01) and two > 200 * MS


def test_a_step_onto_the_network_takes_the_networks_range(reducing):
    within, across = (predict(reducing, on, source="h100") for on in ("8xb200", "64xb200"))
    assert across.high_ns / across.step_ns > 1.5 * within.high_ns / within.step_ns


def test_collectives_over_unknown_links_are_carried_over(reducing):
    found = predict(reducing, Device("New", 1000, bf16_tflops=100))
    (row,) = (row for row in found.rows if row.kind == "communication")
    assert (row.predicted_ns, row.modelled_share) == (40 * MS, 0)


def test_a_count_for_a_trace_of_one_device_is_refused(run):
    with pytest.raises(SteplensError, match=r"8 devices: .* no collectives .* leave out the count"):
        predict(run, "8xh100")
    assert predict(run, "1xh100").step_ns == predict(run, "h100").step_ns


def bare_job(folder, present=4, world_size=None):
    """Four ranks, whose collectives state neither a group nor a size."""

    def program(ranks):
        for rank in ranks:
            rank.op(10_000, args=SQUARE)
        machine.collective(ranks, 40_000, named=False)

    folder.mkdir(exist_ok=True)
    for rank in machine.repeated_on(4, program)[:present]:
        (folder / f"rank{rank.number}.json").write_text(rank.text(world_size))
    return open_run(folder)


def counted(count, **more):
    return Hardware(**vars(sheet(**more)) | {"count": count})


@pytest.mark.parametrize(("present", "world_size"), [(4, None), (4, 4), (1, 4)])
def test_collectives_with_no_group_follow_the_count(tmp_path, present, world_size):
    run = bare_job(tmp_path, present, world_size)
    source = sheet(per_node=1)
    same, many = (predict(run, counted(n, per_node=1), source=source) for n in (4, 64))
    assert same.step_ns == same.measured_step_ns
    # A ring sends 2 (r - 1) / r of the buffer.
    assert many.step_ns == pytest.approx((10 + 40 * (63 / 64) / (3 / 4)) * MS, rel=0.03)
    assert many.low_ns < many.step_ns < many.high_ns and many.modelled_share < 0.3


def test_one_rank_of_a_job_of_unknown_size_needs_the_recorded_count(tmp_path):
    run = bare_job(tmp_path, present=1)
    with pytest.raises(SteplensError, match="--source"):
        predict(run, "1024xh100")
    assert predict(run, "1024xh100", source="4xh100").step_ns > 60 * MS


def test_a_count_needs_data_parallelism_whole_replicas_and_links(open_ranks, reducing):
    def job(*groups):
        def program(ranks):
            for about, members in groups:
                own = [ranks[number] for number in members]
                machine.collective(own, 1000, group=f"{about}{members[0]}", about=about)

        return open_ranks(machine.repeated_on(4, program))

    with pytest.raises(SteplensError, match="no data-parallel group"):
        predict(job(("tp", (0, 1, 2, 3))), "64xh100")
    both = job(("tp", (0, 1)), ("tp", (2, 3)), ("dp", (0, 2)), ("dp", (1, 3)))
    with pytest.raises(SteplensError, match="one replica of the model takes 2"):
        predict(both, "7xh100")
    unlinked = Hardware.of(Device("New", 1000, bf16_tflops=100))
    with pytest.raises(SteplensError, match="link_gb_s"):
        predict(reducing, Hardware(**vars(unlinked) | {"count": 64}))


def test_a_five_line_spec_gives_a_range(run, tmp_path, cli):
    folder = machine.write_job(tmp_path / "job", [machine.repeated(mixed)])
    spec = tmp_path / "new.toml"
    spec.write_text('name = "New"\nbf16_tflops = 2000\nbandwidth_gb_s = 8000\n')
    found = cli("predict", folder, "--on", spec, "--json").json
    assert 2 * MS < found["low_ns"] < found["step_ns"] < found["high_ns"] < 20 * MS
    assert "Worth it below" in cli("predict", folder, "--on", spec).out


@pytest.mark.parametrize("flag", ["on", "source"])
def test_a_request_from_the_network_opens_no_file(run, tmp_path, flag):
    (tmp_path / "c.toml").write_text('device = "h200"')
    request = RunContext(run._dataset, Progress(), QueryLimits(rows=10, seconds=10))
    assert api.predict(request, "1xh200").scalars["cluster"] == "1 × H200-SXM"
    with pytest.raises(SteplensError, match="no device is called"):
        api.predict(request, **{"on": "h100", flag: str(tmp_path / "c.toml")})


def test_an_unknown_source_is_asked_for_and_a_cpu_run_has_no_figures(training_file):
    with pytest.raises(SteplensError, match="--source"):
        predict(open_run(training_file), "h100")
    found = predict(open_run(traces.DEMO), "h100")
    assert found.step_ns is None and found.notes[0].kind == "nothing_to_predict"


def test_real_traces_keep_their_time_on_their_own_device(shared):
    for name in ("h100", "mi300x"):
        run = open_run(shared / f"corpus/pair-vit-classifier/{name}.json.gz")
        assert predict(run, name).step_ns == pytest.approx(
            run.summary().ranks["step_ns"][0], rel=0.01
        )


def test_a_device_outside_the_catalogue_is_guessed_from_its_properties(tmp_path, monkeypatch):
    def predicted(name):
        properties = {"computeMajor": 8, "computeMinor": 0, "numSms": 108, "totalGlobalMem": 4e10}
        monkeypatch.setattr(machine, "A100", {"id": 0, "name": name, **properties})
        ranks = [machine.repeated(lambda rank: rank.op(1000))]
        return predict(open_run(machine.write_job(tmp_path / name, ranks)), "h100")

    known = predicted("NVIDIA A100-PCIE-40GB")
    guessed = predicted("NVIDIA PG506-230")
    assert guessed.step_ns == pytest.approx(known.step_ns, rel=0.05)
    assert guessed.high_ns - guessed.low_ns > known.high_ns - known.low_ns
    assert guessed.notes[0].kind == "device_guessed"
