"""In a real browser: runs whose files change while the page is open."""

import os
import subprocess
import sys

import pytest

from tests import traces
from tests.web.runs import age
from tests.web.serving import served

# It writes a capture of two steps, waits for a line, and then writes more until its input ends.
PROFILED_JOB = """
import select, sys, torch
from torch.profiler import profile, schedule, tensorboard_trace_handler

captures = 0
plan = schedule(wait=0, warmup=1, active=2)
with profile(schedule=plan, on_trace_ready=tensorboard_trace_handler(sys.argv[1])) as profiler:
    while captures < 2 or not select.select([sys.stdin], [], [], 0.4)[0]:
        for _ in range(3):
            torch.ones(64, 64) @ torch.ones(64, 64)
            profiler.step()
        captures += 1
        if captures == 1:
            sys.stdin.readline()
print(captures)
"""


@pytest.mark.slow
def test_a_real_profiler_writes_into_the_open_folder(tmp_path, cache, tab_on):
    pytest.importorskip("torch")
    (tmp_path / "logs").mkdir()
    command = [sys.executable, "-c", PROFILED_JOB, tmp_path / "logs/job"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with served(tmp_path / "logs", cache) as base:
        page = tab_on(base).open("")
        assert "No runs in" in page.inner_text("main")
        with subprocess.Popen(command, **pipes) as job:
            try:
                page.get_by_role("link", name="job").click()
                page.wait_for_selector("main :text('CPU, 2 steps')")
                print(file=job.stdin, flush=True)
                page.wait_for_selector("#status:has-text('job is still being written')")
                captures = int(job.communicate()[0])
            finally:
                job.kill()
        page.wait_for_selector(f"main :text('{captures} captures, CPU, {2 * captures} steps')")
        assert not page.inner_text("#status")
        page.close()


def test_a_half_written_file_says_so_until_an_older_whole_one_replaces_it(tmp_path, cache, tab_on):
    path = traces.write(tmp_path / "logs/job/rank0.json", traces.training(steps=6), rank=0)
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) * 2 // 3])
    with served(age(tmp_path / "logs"), cache) as base:
        tab = tab_on(base)
        page = tab.open("run=job")
        warning = page.locator(".banner .warning").first
        assert warning.bounding_box()["y"] < page.locator("h1").bounding_box()["y"]
        assert "incomplete" in tab.open("page=runs").inner_text("tr.marked")
        assert "cut short" in tab.open("run=job").inner_text("#status")
        (copy := tmp_path / "copy").write_bytes(whole)
        os.utime(copy, (1e9, 1e9))
        copy.replace(path)
        page.wait_for_selector("main :text('6 steps')")
        assert not page.query_selector(".banner .warning") and not page.inner_text("#status")
        page.close()
