"""One unchanged four-rank job, which goes from healthy to slow, hung, stopped and killed."""

import json
import os
import re
import signal
from functools import partial
from pathlib import Path
from shutil import which

import pytest

import steplens
from tests.metrics.prometheus import promtool, scraping
from tests.metrics.test_export import get
from tests.monitor.jobs import TRAINING, launcher, needs_torch, running, seen, status, torchrun
from tests.servers import eventually, free_port

DASHBOARD = Path(steplens.__file__).parent / "monitor" / "prometheus" / "grafana.json"
HANG_LINE = next(n for n, line in enumerate(TRAINING.split("\n"), 1) if "HANG" in line)


def reported(job, reason):
    return [each for each in job.captures if each.reason == reason and each.state == "reported"]


def check_the_slowdown(folder, cli):
    (folder.parent / "slow2").touch()
    job = seen(folder, lambda job: reported(job, "slowdown"))
    (capture,) = reported(job, "slowdown")
    assert (capture.rank, capture.cause) == (2, "input")
    report = " ".join(Path(capture.report).read_text("utf-8").split())
    assert re.search(r"usual time, 1\d\d ms more. Rank 2 is last.* longer for input", report)
    assert "capture --------------------------- Slower: +1" in report and "num_workers" in report
    steps = steplens.open(capture.folder).steps().filter("complete")["rank", "step"].rows()
    wanted = range(capture.first_step, capture.first_step + 5)
    assert steps == [(rank, step) for rank in range(4) for step in wanted]
    slow = seen(folder, lambda job: job.slow_rank).slow_rank
    assert (slow.rank, slow.phase) == (2, "input")
    assert slow.extra_ns == pytest.approx(150e6, rel=0.2)
    outcome = cli("watch", folder, "--check")
    assert outcome.code == 1 and outcome.out.startswith("Slow: ") and "Rank 2 spends" in outcome.out
    phases = {row["rank"]: row["phases"] for row in cli("watch", folder, "--json").json["rows"]}
    assert phases[0]["backward_wait"] > 100e6 > phases[2]["backward_wait"]


def check_the_hang(folder, cli):
    (folder.parent / "hang1").touch()
    job = seen(folder, lambda job: job.incidents)
    assert (job.state, job.trouble.ranks, job.incidents[0].ranks) == ("hung", [1], [1])
    assert f"train.py:{HANG_LINE} __getitem__" in job.incidents[0].message
    assert "Stack of ranks 0,2-3" in cli("watch", folder).out
    assert "rank 0 is hung" in cli("watch", folder, "--capture").refusal
    return job.step


def has_series(query, panel):
    texts = (each["expr"].replace("$__rate_interval", "5m") for each in panel["targets"])
    found = [query(text.replace("$job", "train")) for text in texts]
    return any(found)


def check_prometheus(query, port, steps):
    """The job stands still, so the counts are exact."""
    eventually(lambda: query(f"count(steplens_steps_total == {steps}) == 4"))
    for panel in json.loads(DASHBOARD.read_text())["panels"]:
        if re.search("GPU|FLOP", panel["title"]):
            assert not has_series(query, panel), panel["title"]
        else:
            # A scrape that times out hides the gauges until the next one.
            eventually(partial(has_series, query, panel))
    promtool("check", "metrics", input=get(port).text)


@needs_torch
@pytest.mark.skipif(not which("promtool"), reason="needs Prometheus; run scripts/test-tools")
@pytest.mark.slow
def test_with_nobody_acting(tmp_path, cli):
    folder, port = tmp_path / "monitoring", free_port()
    with (
        running(tmp_path, TRAINING, [*launcher(port=port), *torchrun()]) as process,
        scraping(port, tmp_path) as query,
    ):
        job = seen(folder, lambda job: reported(job, "healthy"))
        assert (job.state, job.slow_rank, len(job.rows)) == ("healthy", None, 4)
        check_the_slowdown(folder, cli)
        steps = check_the_hang(folder, cli)
        check_prometheus(query, port, steps)
        (tmp_path / "hang1").unlink()
        seen(folder, lambda job: not job.trouble)

        os.kill(pid := status(folder, 3)["pid"], signal.SIGSTOP)
        try:
            job = seen(folder, lambda job: len(job.incidents) > 1)
        finally:
            os.kill(pid, signal.SIGKILL)
        assert (job.state, job.incidents[1].kind, job.incidents[1].ranks) == ("stopped",) * 2 + (
            [3],
        )
        assert process.wait(120) == 1
    told = (tmp_path / "out.txt").read_text("utf-8")
    for words in ("their usual time; capturing", "steplens: Steps took", "steplens: No step for"):
        assert words in told
    assert "steplens: Rank 3 was stopped by a signal" in told and "\nRank 3 died" in told
    assert {row.state for row in seen(folder, bool).rows[:3]} <= {"terminated", "failed"}
    logged = steplens.open(folder).steps(rank=2)
    assert logged["step"].to_list() == list(range(2, len(logged) + 2)) and len(logged) >= steps - 2
    assert logged["input_ns"].min() > 60e6 and logged["input_ns"][-1] > 210e6
