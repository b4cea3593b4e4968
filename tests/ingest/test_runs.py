"""Which files form a run, and which processes are its ranks."""

import gzip
import json
import re
import shlex
import tarfile
from pathlib import PurePosixPath

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import steplens
from steplens.analysis.distributed.job import DistributedJob
from steplens.api import timeline
from steplens.ingest.captures import CaptureMeta
from steplens.ingest.library import Library, list_runs
from steplens.readers.rules import TraceRules
from steplens.store.capture import ProcessInfo
from tests.traces import (
    ALL_REDUCE,
    kernel,
    kinds_of,
    launch,
    op,
    parsed_files,
    span,
    step,
    text,
    write,
)

EPOCH = 1_700_000_000_000_000
SECOND = 1_000_000
HOUR = 3600 * SECOND


def worker(pid, start, *, work=3000, device=0, first_step=1, late=0, first_id=1, steps=5):
    """Steps of 10 ms: a kernel of `work`, and an all-reduce that ends at 9 ms."""
    events = []
    for number in range(steps):
        at = start + 10_000 * number
        ids = 10 * number
        host = [
            step(first_step + number, at, 10_000),
            op("aten::mm", at + 10, 20, {"External id": first_id + number}),
            launch(ids + 1, at + 15),
            launch(ids + 2, at + 50),
        ]
        events += [event | {"pid": pid} for event in host]
        events.append(kernel("gemm", at + 100, work, ids + 1, device=device))
        events.append(kernel(ALL_REDUCE, at + 7000 + late, 2000 - late, ids + 2, 20, device))
    return events


def front_end(pid, start):
    return [span("tokenize", start + 20_000 * n, 15_000, "cpu_op", pid=pid) for n in range(3)]


def sources(path):
    """Each rank's files."""
    found = {}
    for part in steplens.open(path)._dataset.parts:
        found.setdefault(part.rank, []).append(part.source)
    return found


def gemm_us(path):
    """The length of each rank's kernel, which the tests use as a name."""
    query = (
        "select rank, max(duration_ns) // 1000, count(*) from events where name = 'gemm' group by 1"
    )
    return {rank: (us, calls) for rank, us, calls in steplens.open(path).sql(query).rows()}


def other_runs(path):
    """The paths that the note offers."""
    notes = [note.message for note in steplens.open(path).notes if note.kind == "other_runs"]
    endings = notes[0].partition("add to the path: ")[2].split(", ") if notes else []
    return [f"{path}{shlex.split(ending)[0]}" for ending in endings]


def handler_name(pid, start, host="node"):
    return f"{host}_{pid}.{start * 1000}.pt.trace.json"


@pytest.mark.parametrize("has_metadata", [True, False])
@pytest.mark.parametrize("ranks", [1, 3])
def test_two_runs_in_one_folder(tmp_path, ranks, has_metadata):
    for start, first_pid, work in ((EPOCH, 500, 3000), (EPOCH + HOUR, 200, 3600)):
        for rank in range(ranks):
            header = {"rank": rank, "world_size": ranks} if has_metadata else {}
            events = worker(first_pid + rank, start + rank, work=work + rank)
            write(tmp_path / handler_name(first_pid + rank, start), events, **header)
    assert gemm_us(tmp_path) == {rank: (3600 + rank, 5) for rank in range(ranks)}
    (older,) = other_runs(tmp_path)
    assert gemm_us(older) == {rank: (3000 + rank, 5) for rank in range(ranks)}


def test_a_run_inside_an_archive_opens_by_name(tmp_path, cli):
    with tarfile.open(tmp_path / "logs.tar", "w") as archive:
        for pid, folder in enumerate(("old", "new"), 1):
            file = write(tmp_path / f"{folder}.json", worker(pid, EPOCH + pid * HOUR, work=pid))
            archive.add(file, f"{folder}/trace.json")
    (older,) = other_runs(tmp_path / "logs.tar")
    assert gemm_us(older) == {0: (1, 5)}
    assert cli("compare", older, tmp_path / "logs.tar", "--json").code == 0
    assert "no run has 'absent'" in cli(f"{tmp_path}/logs.tar@absent").refusal


def test_the_page_lists_each_run_of_a_folder(tmp_path):
    for pid in (1, 2):
        events = worker(pid, EPOCH + pid * HOUR, work=pid)
        write(tmp_path / handler_name(pid, EPOCH), events, rank=0, world_size=1)
    assert [gemm_us(run.path)[0][0] for run in list_runs(tmp_path, False)] == [2, 1]


@pytest.mark.parametrize("starts", [(EPOCH, EPOCH + SECOND), (0, 10)], ids=["clock", "no clock"])
def test_one_process_with_two_workloads_is_two_runs(tmp_path, starts):
    write(tmp_path / "baseline.json", worker(7, starts[0]))
    later = worker(7, starts[1], first_id=513)
    faster = [e | {"dur": e["dur"] // 2} if e["name"] == "gemm" else e for e in later]
    write(tmp_path / "compiled.json", faster)
    assert sources(tmp_path) == {0: ["compiled.json"]}
    assert other_runs(tmp_path) == [f"{tmp_path}/baseline.json"]
    write(tmp_path / "compiled.json", later)
    assert not starts[0] or sources(tmp_path) == {0: ["baseline.json", "compiled.json"]}


@pytest.mark.parametrize(
    "names",
    [
        ("node_7.1700000000001.pt.trace.json", "node_7.1700000099001.pt.trace.json"),
        ("iteration_10/rank0_trace.json", "iteration_20/rank0_trace.json"),
        ("trace_4.json", "trace_9.json"),
        ("1782799835.68-TP-0-EXTEND.trace.json", "1782799835.68-TP-0-DECODE.trace.json"),
        ("prof_rank-0_7_20260101120000123.json", "prof_rank-0_7_20260101130000456.json"),
        ("rank-0.Jul_15_10_52_41.1074.pt.trace.json", "rank-0.Jul_15_11_52_41.977.pt.trace.json"),
    ],
)
def test_the_same_process_again_is_another_capture(tmp_path, names):
    write(tmp_path / names[0], worker(7, EPOCH), rank=0)
    write(tmp_path / names[1], worker(7, EPOCH + HOUR, first_id=513), rank=0)
    assert sources(tmp_path) == {0: list(names)}


def test_a_container_that_starts_again_with_the_same_pid(tmp_path):
    for start in (EPOCH, EPOCH + HOUR):
        write(tmp_path / handler_name(1, start), worker(1, start), rank=0)
    assert sources(tmp_path) == {0: [handler_name(1, EPOCH + HOUR)]}
    assert sources(*other_runs(tmp_path)) == {0: [handler_name(1, EPOCH)]}


@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("dp0_pp1_tp1_dcp0_ep1_rank3.1765516700499498181.pt.trace.json.gz", 3),
        ("1765516657148888380-rank-2.1765516700499498181.pt.trace.json.gz", 2),
        ("1782799835.6885648-TP-5-EP-5-DECODE.trace.json.gz", 5),
        ("iteration_10/rank12/trace.json", 12),
        ("tp_rank1_pp_rank0.json", None),
        ("lora_rank16.json", None),
        ("llama_tp4.json", None),
        ("num_worker4.json", None),
        ("worker_process_4321.sqlite", None),
        ("job-worker-0_4321.1700000000000.pt.trace.json", None),
    ],
)
def test_ranks_in_names(name, rank):
    assert CaptureMeta(PurePosixPath(name), None, None, 0, 0, ProcessInfo(4321)).named_rank == rank


@pytest.mark.parametrize("skew", [20 * SECOND, 3 * HOUR, -3 * HOUR])
def test_repeated_runs_on_nodes_whose_clocks_differ(tmp_path, skew):
    for run in range(2):
        for rank in range(4):
            start = EPOCH + run * HOUR + skew * (rank // 2)
            pid = 100 * run + rank + 1
            events = worker(pid, start, work=pid)
            write(tmp_path / handler_name(pid, start), events, rank=rank, world_size=4)
    assert [us for us, _ in map(gemm_us(tmp_path).get, range(4))] == [101, 102, 103, 104]


@pytest.mark.parametrize(("late", "ranks"), [(1500, 2), (0, 1)])
def test_collectives_that_end_together_join_clocks_that_differ(tmp_path, late, ranks):
    write(tmp_path / "alpha.json", worker(11, EPOCH))
    write(tmp_path / "beta.json", worker(12, EPOCH + HOUR, late=late))
    assert len(sources(tmp_path)) == ranks


@pytest.mark.parametrize("skew", [0, 20 * SECOND])
def test_the_newest_run_borrows_no_rank_from_an_older_one(tmp_path, skew):
    for rank in range(2):
        write(tmp_path / f"a{rank}.json", worker(rank + 1, EPOCH + skew * rank), rank=rank)
    write(tmp_path / "b0.json", worker(9, EPOCH + HOUR), rank=0)
    assert sources(tmp_path) == {0: ["b0.json"]}


@pytest.mark.parametrize("pids", [(11, 12), (1, 1)], ids=["one host", "containers"])
def test_two_engines_that_both_are_rank_0(tmp_path, pids):
    for number, pid in enumerate(pids):
        events = worker(pid, EPOCH + number, work=1000 + number)
        write(tmp_path / f"170000000{number}-rank-0.pt.trace.json", events, rank=0, world_size=1)
    run = steplens.open(tmp_path)
    assert gemm_us(tmp_path) == {0: (1000, 5), 1: (1001, 5)}
    assert run._dataset.jobs == [0, 1] and kinds_of(run.notes)["several_jobs"] == 2
    assert (DistributedJob.of(run._dataset).matches.instance < 0).all()


@pytest.mark.parametrize("output", [None, "saved", "export.json"])
def test_engines_and_front_ends_keep_their_places(tmp_path, output):
    path = tmp_path / "logs"
    for engine in range(2):
        for rank in range(2):
            events = worker(10 + 2 * rank + engine, EPOCH, work=1000 + 10 * engine + rank)
            write(
                path / f"dp{engine}_pp0_tp{rank}_rank{rank}.json", events, rank=rank, world_size=2
            )
    write(path / "node_5.async_llm.1700000000000.pt.trace.json", front_end(5, EPOCH - 100))
    if output:
        steplens.open(path).export(path := tmp_path / output)
    run = steplens.open(path)
    assert gemm_us(path) == {0: (1000, 5), 1: (1001, 5), 2: (1010, 5), 3: (1011, 5)}
    assert run.summary().ranks["rank"].to_list() == [0, 1, 2, 3]
    assert "tokenize" not in run.ops()["name"]
    assert run.table("captures").select("rank", "job").rows() == [
        *((0, 0), (1, 0), (2, 2), (3, 2), (-1, None))
    ]
    assert run.sql("select count(*) from events where rank < 0").item() == 3
    job = DistributedJob.of(run._dataset)
    pairs = {tuple(job.rank[job.matches.instance == each]) for each in job.matches.instance}
    assert pairs == {(0, 1), (2, 3)}


def test_a_front_end_is_on_the_timeline_and_in_a_cut(tmp_path):
    write(tmp_path / "logs/worker.json", worker(2, EPOCH), rank=0, world_size=1)
    write(tmp_path / "logs/front.json", front_end(1, EPOCH), rank=0, world_size=1)
    library = Library(tmp_path / "logs", TraceRules.load(None))
    shown = timeline.RunTimeline(library.dataset("."))
    assert [part["rank"] for part in timeline.layout(shown)["parts"]] == [0, -1]
    assert timeline.search(shown, "tokenize")["count"] == 3
    steplens.open(tmp_path / "logs").export(tmp_path / "cut", time="0-10ms")
    assert steplens.open(tmp_path / "cut").sql("select * from events where rank < 0").height == 1


def test_a_cpu_run_at_another_time_is_no_helper(tmp_path):
    write(tmp_path / "gpu.json", worker(1, EPOCH))
    write(tmp_path / "cpu.json", front_end(2, EPOCH + HOUR))
    assert sources(tmp_path) == {0: ["cpu.json"]}


@pytest.mark.parametrize("header", ["first", "last", "none"])
@pytest.mark.parametrize("kept", [2, 5, 9])
def test_a_half_written_file_stays_in_its_run(tmp_path, header, kept):
    base = {"baseTimeNanoseconds": EPOCH * 1000}
    for run in range(2):
        for rank in range(3):
            pid = 10 * run + rank + 1
            members = {} if header == "none" else {"distributedInfo": {"rank": rank}}
            events = {"traceEvents": worker(pid, (run + 1) * HOUR + 1000 * (2 - rank))}
            data = json.dumps(
                events | members | base if header == "last" else members | base | events
            )
            if pid == 13:
                data = data[: [m.start() for m in re.finditer('{"ph"', data)][kept] + 9]
            (tmp_path / f"node_{pid}.json").write_text(data)
    assert sources(tmp_path) == {rank: [f"node_{11 + rank}.json"] for rank in range(3)}


def with_rank_argument(event, rank):
    args = event.get("args", {}) | {"rank": rank}
    return event | {"args": args, "pid": event["pid"] + rank * 10**8}


MERGERS = {
    "rank argument": with_rank_argument,
    "rank argument alone": lambda e, rank: e | {"args": e.get("args", {}) | {"rank": rank}},
    "sglang": lambda event, rank: event | {"pid": f"[TP{rank:02d}] {event['pid']}"},
    "prefix": lambda event, rank: event | {"pid": f"rank{rank}_{event['pid']}"},
    "offset": lambda event, rank: event | {"pid": event["pid"] + rank * 10**6},
    "pid is rank": lambda event, rank: event | {"pid": rank},
    "untouched": lambda event, rank: event,
}


def merged(ranks, merger):
    return [MERGERS[merger](event, rank) for rank, own in enumerate(ranks) for event in own]


def four_ranks(start=EPOCH):
    return [worker(50 + rank, start + rank, work=1000 + rank, late=rank) for rank in range(4)]


FOUR = {rank: (1000 + rank, 5) for rank in range(4)}


@pytest.mark.parametrize("is_sorted", [False, True], ids=["in blocks", "by time"])
@pytest.mark.parametrize("merger", MERGERS)
def test_a_merged_trace_gives_each_rank(tmp_path, merger, is_sorted):
    ranks = [worker(50 + r, EPOCH + r, work=1000 + r, device=r * is_sorted) for r in range(4)]
    events = merged(ranks, merger)
    events.sort(key=lambda event: event["ts"] * is_sorted)
    file = write(tmp_path / "merged_rank0.json", events, rank=0, world_size=4)
    run = steplens.open(file)
    assert gemm_us(file) == FOUR and run._dataset.jobs == [0]
    assert run.summary().ranks["steps"].to_list() == [5] * 4
    assert run.sql("select * from events where kind = 'kernel' and launch is null").is_empty()


def test_ranks_in_the_names_of_processes(open_events):
    events = merged(four_ranks()[:2], "offset")
    for pid, rank in ((50, 6), (0, 6), (1000051, 2), (1000000, 2)):
        events.append(
            {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"RANK {rank}"}}
        )
    assert open_events(events).summary().ranks["rank"].to_list() == [2, 6]


def test_a_stray_pid_or_rank_argument_splits_nothing(open_events):
    stray = [op("a", EPOCH, 1, {"rank": 1}) | {"pid": 0}, op("b", EPOCH, 1, {"rank": 2})]
    assert len(open_events(stray + worker(100, EPOCH)).table("captures")) == 1


@pytest.mark.parametrize("singles", [4, 2])
@pytest.mark.parametrize("merger", MERGERS)
def test_a_rank_in_two_files_counts_once(tmp_path, merger, singles):
    ranks = four_ranks(HOUR)
    write(tmp_path / "merged.json", merged(ranks, merger))
    for rank in range(singles):
        header = {"rank": rank, "world_size": 4, "baseTimeNanoseconds": EPOCH * 1000}
        write(tmp_path / f"rank{rank}.json", ranks[rank], **header)
    assert gemm_us(tmp_path) == FOUR and not other_runs(tmp_path)
    assert sources(tmp_path)[0] == ["rank0.json"]


def test_a_copy_under_another_name_counts_once(tmp_path):
    for name in ("trace.json", "trace (1).json", "backup/trace.json"):
        write(tmp_path / name, worker(1, EPOCH))
    assert sources(tmp_path) == {0: ["trace.json"]}


@pytest.mark.parametrize(
    "join",
    [
        *("".join, "\r\n".join, "\nsaved the trace\n".join),
        lambda texts: f"[{', '.join(texts)}]",
        lambda texts: "\n".join(json.dumps(json.loads(each)["traceEvents"]) for each in texts),
        lambda texts: b"".join(gzip.compress(each.encode()) for each in texts),
    ],
)
@pytest.mark.parametrize("chunk", [1024, 1 << 22])
def test_joined_traces_are_all_read(tmp_path, monkeypatch, scanner, join, chunk):
    monkeypatch.setattr("steplens.readers.scan.trace.CHUNK_BYTES", chunk)
    data = join([text(events, rank=rank) for rank, events in enumerate(four_ranks())])
    (file := tmp_path / "all.json").write_bytes(data if isinstance(data, bytes) else data.encode())
    assert gemm_us(file) == FOUR


@pytest.mark.parametrize(
    ("after", "kind", "words"),
    [
        ("\nDone in 3 s\n", "trailing_text", "11 bytes"),
        ('{"lr": 0.1}', "trailing_text", "11 bytes"),
        ('{"traceEvents": [{"ph', "bad_file", "truncated before its first event"),
    ],
)
def test_other_text_after_a_trace_is_told(open_bytes, after, kind, words):
    run = open_bytes(text(worker(1, EPOCH), rank=0) + after)
    (note,) = (note for note in run.notes if note.level == "warning")
    assert note.kind == kind and words in note.message and run.summary().ranks["steps"][0] == 5


RUNS = st.fixed_dictionaries(
    {
        "engines": st.integers(1, 2),
        "ranks": st.integers(1, 3),
        "captures": st.integers(1, 2),
        "has_metadata": st.booleans(),
        "has_front_end": st.booleans(),
        "merger": st.sampled_from([None, None, "rank argument", "sglang", "offset"]),
        "keeps_singles": st.booleans(),
        "folder": st.sampled_from(["", "shared", "own{run}", "own{run}/node{rank}"]),
    }
)


def simulate(root, run, engines, ranks, captures, **options):
    """Writes a run. Gives its kernel's length and count on each rank, job by job."""
    has_metadata = options["has_metadata"] or engines > 1
    merger = options["merger"] if engines == captures == 1 and ranks > 1 else None
    start = EPOCH + run * HOUR
    truth = []
    folder = root / options["folder"].format(run=run, rank=0)
    for engine in range(engines):
        pids = [1000 * run + 100 * engine + rank + 10 for rank in range(ranks)]
        truth.append([(pid, 5 * captures) for pid in pids])
        for capture in range(captures):
            at = start + 30 * SECOND * capture + 7 * engine
            numbers = {"first_step": 1 + 20 * capture, "first_id": 1 + 512 * capture}
            traces = [worker(p, at + p % 10, work=p, **numbers) for p in pids]
            if merger:
                write(folder / f"merged{run}.json", merged(traces, merger))
            for rank in range(ranks if options["keeps_singles"] or not merger else 0):
                own = root / options["folder"].format(run=run, rank=rank)
                header = {"rank": rank, "world_size": ranks} if has_metadata else {}
                write(own / handler_name(pids[rank], at), traces[rank], **header)
    if options["has_front_end"]:
        write(folder / f"node_{run + 1}.async_llm.json", front_end(run + 1, start - 50))
    return truth


def jobs_of(path):
    dataset = steplens.open(path)._dataset
    kernels = gemm_us(path)
    places = sorted({(part.job, part.rank) for part in dataset.parts})
    jobs = [[kernels[rank] for own, rank in places if own == job] for job in dataset.jobs]
    return sorted(jobs), len(dataset.helpers)


@settings(max_examples=25)
@given(st.lists(RUNS, min_size=1, max_size=3))
def test_simulated_folders(tmp_path_factory, runs):
    root = tmp_path_factory.mktemp("logs")
    *older, newest = [
        (simulate(root, number, **run), run["has_front_end"]) for number, run in enumerate(runs)
    ]
    assert jobs_of(root) == newest
    reached = []
    waiting = other_runs(root)
    while waiting:
        reached.append(jobs_of(path := waiting.pop()))
        waiting += other_runs(path)
    assert sorted(reached) == sorted(older)


@pytest.mark.parametrize(
    ("old_start", "old_rank", "is_spared"),
    [(-HOUR, 0, True), (-HOUR, 1, False), (-20_000, 0, False)],
    ids=["an older run", "another rank", "another job"],
)
def test_previews_choose_as_a_full_read_does(tmp_path, cache, old_start, old_rank, is_spared):
    root = tmp_path / "logs"
    write(root / "a/trace.json", worker(1, EPOCH + old_start), rank=old_rank, world_size=2)
    write(root / "b/trace.json", worker(2, EPOCH), rank=0, world_size=2)
    found = sources(root)
    assert parsed_files(cache) == len(found) == (1 if is_spared else 2)
    # A file with no preview has all of them read.
    write(root / "c/unranked.json", worker(3, EPOCH - 9 * HOUR))
    assert sources(root) == found


def test_real_folders(shared):
    folder = shared / "field/two-runs-one-folder"
    assert [name[:5] for name in sources(folder)[0]] == ["hosta", "hosta"]
    assert [name[:5] for name in sources(*other_runs(folder))[0]] == ["hostb", "hostb"]
    ranks = steplens.open(shared / "field/merged-4-ranks").summary().ranks
    assert ranks.select("rank", "steps").rows() == [(rank, 3) for rank in range(4)]
    assert len(sources(shared / "corpus/nsys-2gpu-before-after")) == 2
    assert len(other_runs(shared / "corpus/jax-conv-mi300x")) == 1
