import dataclasses
import inspect
import os
import random
import re
import select
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import steplens
import steplens.monitor
from steplens.core.monitoring import MonitorSettings
from steplens.monitor._aggregator import RankMetrics
from tests.metrics.prometheus import needs_prometheus, promtool
from tests.monitor.folders import MS, SECOND, hung, write_rank
from tests.readers.test_conformance import assert_same_tables, run_every_command
from tests.servers import eventually
from tests.traces import kinds_of

pytestmark = pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")
HERE = Path(__file__).parent
STORED = HERE.parent / "stored" / "monitor-v1"
ALL_REDUCE = "/env/site-packages/torch/distributed/distributed_c10d.py:9 all_reduce"


@pytest.fixture
def watch(tmp_path, cli):
    return lambda: cli("watch", tmp_path, "--json").json


@pytest.mark.parametrize(
    ("world", "slow", "others", "phase"),
    [
        (8, {"input": 40}, {"backward_wait": 40}, "input"),
        (8, {"backward": 40}, {"backward_wait": 40}, "backward"),
        # With FSDP the others wait in their next all-gather.
        (3, {"optimizer": 40}, {"forward": 40}, "optimizer"),
        (4, {"logging": 40}, {"forward": 40}, "logging"),
        (2, {"input": 40}, {"forward": 40}, "input"),
        (2, {"forward": 40}, {"backward_wait": 40}, "forward"),
        # Either of two could be waiting; all are slow alike; it is too little to matter.
        (2, {"forward": 40}, {"backward": 40}, None),
        (8, {"input": 40}, {"input": 40}, None),
        (8, {"input": 3}, {"backward_wait": 3}, None),
    ],
)
def test_the_slow_rank(tmp_path, watch, world, slow, others, phase):
    for rank in range(world):
        write_rank(tmp_path, rank, world, slow if rank == 1 else others)
    expected = {"rank": 1, "phase": phase, "extra_ns": pytest.approx(40 * MS, abs=MS)}
    assert watch()["slow_rank"] == (phase and expected)


def test_with_many_ranks_the_odd_one_stays_on_the_screen(tmp_path, cli):
    for rank in range(200):
        changes = {"forward" if rank == 117 else "backward_wait": 40}
        write_rank(tmp_path, rank, 200, changes, gc_ms=38 * (rank == 117))
    text = cli("watch", tmp_path).out
    assert re.search(r"Rank 117 spends .* collecting garbage", text) and re.search(
        r"\n117 +1  running", text
    )
    assert text.count("\n") < 24


@pytest.mark.parametrize(
    ("odd", "others", "kind", "words"),
    [
        (
            hung("t.py:3 save"),
            hung(ALL_REDUCE, "t.py:7 f"),
            "hung",
            "Rank 2 stopped .* t.py:3 save",
        ),
        (hung("t.py:7 f", step=39), hung("t.py:7 f"), "hung", "Rank 2 stopped in step 39"),
        (hung("t.py:7 f"), hung("t.py:7 f"), "hung", "All ranks stand in step 40, at t.py:7 f"),
        (hung("t.py:3 load"), {}, "hung", "Rank 2 stopped"),
        (
            {"interval_ns": 1, "silent_s": 60},
            hung(),
            "silent",
            "Rank 2 fell",
        ),
        (
            {"state": "failed", "error": "OutOfMemoryError", "stack": ["t.py:5 f"]},
            {"state": "failed", "error": "Connection reset", "stack": [ALL_REDUCE, "t.py:7 f"]},
            "failed",
            "Rank 2 failed in step 40 with OutOfMemoryError, at t.py:5 f",
        ),
    ],
)
def test_who_stopped_the_job(tmp_path, watch, odd, others, kind, words):
    for rank in range(4):
        write_rank(tmp_path, rank, 4, **odd if rank == 2 else others)
    found = watch()
    assert found["state"] == kind and re.search(words, found["trouble"]["message"])


def test_an_earlier_job_and_a_damaged_status_are_no_trouble(tmp_path, watch):
    long_ago = time.time_ns() - 10_000 * SECOND
    for rank in range(4):
        write_rank(tmp_path, rank, 4, started_ns=long_ago, time_ns=long_ago)
    for rank in range(3):
        write_rank(tmp_path, rank, 4)
    (tmp_path / ".live/rank1.status").write_text('{"version": 1, "rank": "1"')
    found = watch()
    assert (found["state"], [row["rank"] for row in found["rows"]]) == ("healthy", [0, 2])
    assert "2 of 4 ranks have not reported" in found["notes"][0]["message"]


def test_the_live_view_in_a_terminal(tmp_path):
    pty = pytest.importorskip("pty")
    write_rank(tmp_path, 0, 1)
    ours, theirs = pty.openpty()
    screen = bytearray()

    def shows(words):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 1 << 16))
        return words in screen

    command = [sys.executable, "-m", "steplens", "watch", tmp_path]
    # Wide enough that a line with the folder's path in it is never wrapped.
    env = os.environ | {"TERM": "xterm", "COLUMNS": str(len(str(tmp_path)) + 100)}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=env) as process:
        try:
            eventually(lambda: shows(b"Healthy: "))
            write_rank(tmp_path, 0, 1, is_slow=True, slowdown=1.5)
            eventually(lambda: shows(b"Slow: "))
            for key, words in ((b"c", b"Capture 1 (request)"), (b"c", b"under way")):
                os.write(ours, key)
                eventually(lambda words=words: shows(words))
            os.write(ours, b"q")
            assert eventually(
                lambda: shows(b"") and process.poll() is not None and [process.poll()]
            ) == [0]
        finally:
            process.kill()
    os.close(ours), os.close(theirs)


def test_the_first_version_of_the_folder_opens(cli):
    found = cli("watch", STORED, "--json").json
    assert (found["state"], found["step"], found["captures"][0]["rank"]) == ("finished", 3, 1)
    assert found["incidents"][0]["ranks"] == [1]
    run = steplens.open(STORED)
    assert run.steps()["step", "duration_ns", "input_ns"].rows() == [
        (1, 10 * MS, MS),
        (2, 20 * MS, MS),
    ]
    counters = dict(run.sql("select series, max(value) from counters group by all").rows())
    assert (counters["forward_ns"], counters["clock_hertz"], counters["tokens"]) == (
        7 * MS,
        1.98e9,
        512,
    )


def test_every_command_runs_on_a_log_and_an_export_keeps_it(tmp_path, cli):
    run_every_command(cli, STORED, tmp_path)
    run = steplens.open(STORED)
    for name in ("log.json", "log.steplens"):
        assert_same_tables(run, steplens.open(run.export(tmp_path / name)))


def test_damage_in_the_folder_never_crashes(tmp_path, cli):
    chance = random.Random(0)
    for attempt in range(60):
        folder = shutil.copytree(STORED, tmp_path / str(attempt))
        for path in chance.sample(sorted(p for p in folder.rglob("*") if p.is_file()), 2):
            numbers = list(re.finditer(rb"\d+|null|\[\]", data := path.read_bytes()))
            odd = chance.choice(
                [b"-1", b"0", b"9" * 19, b"9" * 23, b"1e999", b"null", b'"x"', b"[]", b"\xff"]
            )
            found = chance.choice(numbers)
            path.write_bytes(data[: found.start()] + odd + data[found.end() :])
        for command in (["watch"], ["watch", "--json"], ["steps"]):
            outcome = cli(*command, folder)
            assert outcome.code == 0 or outcome.refusal


def test_lost_and_damaged_lines_are_told_but_not_one_being_written(tmp_path):
    write_rank(tmp_path, 0, 1)
    lines = (log := tmp_path / "rank0.monitor.jsonl").read_text().splitlines(keepends=True)
    log.write_text("".join(lines)[:-9])
    assert list(kinds_of(steplens.open(log).notes)) == ["no_timeline"]
    log.write_text("".join([*lines[:5], lines[5][:30], "\n", lines[0], *lines[9:]]))
    run = steplens.open(log)
    assert run.steps()["step"].to_list() == [*range(4), *range(8, 40)]
    assert {n.kind: n.count for n in run.notes if n.level == "warning"} == {
        "bad_lines": 1,
        "steps_lost": 4,
    }


@needs_prometheus
def test_the_alerts():
    promtool(
        "check", "rules", Path(steplens.monitor.__file__).with_name("prometheus") / "alerts.yml"
    )
    promtool("test", "rules", HERE / "alerts.test.yml")


def test_the_public_surface(cli):
    """Programs depend on these. Add to them freely; never change or remove."""
    settings = (
        "slowdown patience_seconds hang_seconds interval_seconds captures capture_steps capture_mb "
        "log_mb flops_per_step peak_tflops port host"
    )
    monitor, docs = (
        steplens.monitor.Monitor,
        (HERE.parents[1] / "docs/monitoring.md").read_text("utf-8"),
    )
    assert steplens.monitor.__all__ == ["Monitor", "lightning_callback", "trainer_callback"]
    assert (
        " ".join(inspect.signature(monitor).parameters) == f"output {settings} first_step framework"
    )
    assert (
        " ".join(each.name for each in dataclasses.fields(MonitorSettings) if each.metadata)
        == settings
    )
    methods = {
        name: " ".join(inspect.signature(own).parameters)
        for name, own in vars(monitor).items()
        if name[0] != "_"
    }
    assert methods == {
        "step": "self samples tokens",
        "phase": "self name",
        "batches": "self loader",
        "close": "self",
    }
    found = cli("watch", STORED, "--json").json
    fields = {
        "": "version rows state step step_ns usual_ns slowdown slow_rank trouble captures "
        "incidents notes",
        "rows": "rank host state step seen_ns step_ns phases device_phases gc_ns samples_per_s "
        "tokens_per_s tflops flop_utilisation host_memory_bytes device_memory_bytes clock_mhz "
        "throttled place stack",
        "captures": "number reason time_ns first_step steps state folder report headline rank "
        "cause change_after",
        "incidents": "kind ranks step time_ns message",
    }
    assert {key: " ".join(found[key][0] if key else found) for key in fields} == fields
    RankMetrics(0)
    names = [
        n
        for n in steplens.metrics._registry.REGISTRY.families
        if re.match("steplens_(?!metrics)", n)
    ]
    words = [*" ".join(fields.values()).split()[1:], *(n.removeprefix("steplens_") for n in names)]
    assert len(names) == 23 and [word for word in words if f"`{word}" not in docs] == ["notes"]


def test_of_two_ranks_that_both_wait_neither_is_blamed(tmp_path, watch):
    for rank in range(2):
        write_rank(tmp_path, rank, 2, **hung(ALL_REDUCE, f"t.py:{rank} f"))
    assert re.search("Rank 0 stands .* t.py:0 f. Rank 1 stands", watch()["trouble"]["message"])
    write_rank(tmp_path, 1, 2, state="finished")
    assert "Rank 1 had finished, after 40 steps" in watch()["trouble"]["message"]
