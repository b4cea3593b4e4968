import pytest

from tests.traces import US, annotation, kernel, kinds_of, launch, op, step, text, training


def windows(run):
    rows = run.steps().select("start_ns", "duration_ns", "complete").rows()
    return [(start // US, length // US, complete) for start, length, complete in rows]


def test_a_step_lasts_until_its_work_ends_and_starts_after_earlier_work(open_events):
    first = [step(4, 0, 35), launch(1, 5), kernel("k", 6, 88, 1)]
    second = [step(5, 35, 35), launch(2, 40), kernel("k", 94, 94, 2)]
    run = open_events([*first, *second, kernel("no launch", 100, 5, stream=8)])
    assert run.steps().select("step", "host_ns", "inferred").rows() == [
        (4, 35 * US, False),
        (5, 35 * US, False),
    ]
    assert windows(run) == [(0, 94, True), (94, 94, True)]
    assert run.kernels(steps=5)["name"].to_list() == ["k", "no launch"]


def test_each_device_has_its_own_window(open_events):
    work = [launch(1, 1), kernel("k", 2, 28, 1), launch(2, 3), kernel("k", 4, 2, 2, device=1)]
    rows = open_events([step(1, 0, 10), *work]).steps()
    assert rows.select("device", "duration_ns").rows() == [("0", 30 * US), ("1", 10 * US)]


@pytest.mark.parametrize(("launches", "lost", "complete"), [(50, 3, False), (100, 1, True)])
def test_lost_kernels_flag_a_step(open_events, launches, lost, complete):
    calls = [launch(index, 10 * index) for index in range(launches)]
    work = [kernel("k", 10 * index + 2, 5, index) for index in range(lost, launches)]
    later = [step(2, 1000, 400), launch(999, 1001), kernel("k", 1002, 5, 999)]
    run = open_events([step(1, 0, 1000), *calls, *work, step(0, -400, 400), *later])
    assert run.steps(steps=1)["complete"].item() == complete
    assert f"{lost} launch" in next(n.message for n in run.notes if n.kind == "lost_kernels")
    assert run.summary().ranks["mean_step_ns"].item() == (600 if complete else 400) * US


def test_the_stub_that_stopping_leaves_is_not_averaged(open_events):
    run = open_events([*training(1), step(2, 100, 3)])
    assert windows(run) == [(0, 100, True), (100, 3, False)]
    assert run.summary().ranks.select("steps", "complete_steps", "step_ns").row(0) == (
        2,
        1,
        100 * US,
    )
    assert run.summary(steps=2).ranks["step_ns"].item() == 3 * US


def test_a_truncated_file_keeps_the_steps_that_it_holds_whole(open_bytes):
    events = sorted(training(), key=lambda event: event["cat"] in ("kernel", "cuda_runtime"))
    data = text(events)
    run = open_bytes(data[: data.index('"ts": 155')])
    assert run.steps()["complete"].to_list() == [True, False, False]


def test_repeated_marker_numbers_are_replaced(open_events):
    run = open_events([step(7, 0, 10), step(7, 10, 10)])
    assert run.steps()["step"].to_list() == [0, 1]


def unmarked(events):
    return [event for event in events if not event["name"].startswith("ProfilerStep")]


def test_steps_from_the_optimizer(open_events):
    run = open_events(unmarked(training()))
    assert windows(run) == [(0, 98, True), (98, 100, True), (198, 100, True)]
    assert run.steps().select("inferred", "source").unique().rows() == [(True, "optimizer")]
    late = open_events([event for event in unmarked(training()) if event["ts"] >= 50])
    assert late.steps()["complete"].to_list() == [False, True, True]


@pytest.mark.parametrize("second", ["Optimizer.step#Adam.step", "Optimizer.step#SGD.step"])
def test_two_optimizers_make_one_step(open_events, second):
    extra = [annotation(second, 100 * index + 98, 2) for index in range(4)]
    assert [length for _, length, _ in windows(open_events(unmarked(training(4)) + extra))] == [
        100
    ] * 4


@pytest.mark.parametrize("name", ["execute_context_1(8)_generation_0(0)", "step[DECODE bs=4]"])
def test_serving_steps(open_events, name):
    events = [annotation(name, at, 10) for at in (0, 50)] + [annotation("step[inner]", 1, 5)]
    run = open_events([*events, launch(1, 52), kernel("k", 55, 20, 1)])
    assert windows(run) == [(0, 50, True), (50, 25, True)]
    assert run.steps()["source"].to_list() == ["serving"] * 2


def repeated(names, times):
    return [op(name, at + 1000 * i, 900) for at in times for i, name in enumerate(names)]


@pytest.mark.parametrize("names", [["a"], ["a", "b", "a", "c"]])
def test_steps_from_repetition(open_events, names):
    run = open_events(repeated(names, range(0, 100_000, 20_000)))
    assert windows(run)[:4] == [(at, 20_000, True) for at in range(0, 80_000, 20_000)]
    assert run.summary().ranks.select("steps", "step_ns").row(0) == (5, 20_000 * US)
    assert run.steps()["inferred"].all()


def test_repetition_after_set_up_and_among_kernels_alone(open_events):
    loop = repeated("abc", range(10_000, 110_000, 20_000))
    assert windows(open_events([op("init", 0, 5), *loop]))[0] == (10_000, 20_000, True)
    kernels = [kernel(event["name"], event["ts"], 5) for event in loop]
    assert windows(open_events(kernels))[1] == (20_000, 20_000, True)


@pytest.mark.parametrize(
    "events",
    [
        [op("embed", 0, 5), *repeated("ab", range(10, 60_000, 5000)), op("head", 70_000, 5)],
        repeated("a", [0, 2000, 30_000, 34_000, 90_000, 200_000]),
    ],
    ids=["layers of one pass", "irregular requests"],
)
def test_what_only_looks_like_a_loop_is_one_window(open_events, events):
    run = open_events(events)
    assert run.steps()["source"].to_list() == ["window"]
    assert "no_steps" in kinds_of(run.notes)
