"""Results of 1,024 ranks, made up here, as a terminal shows them."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steplens.analysis.ranks import RankRow, Ranks, Straggler
from steplens.core.notes import Note, Notes
from steplens.core.numbers import format_numbers
from steplens.monitor.job import read_job
from steplens.views.blocks import Display, note_lines
from steplens.views.cohorts import find_cohorts
from steplens.views.distributed import ranks_blocks
from steplens.views.terminal import render_text
from tests.monitor.folders import write_rank

MS = 10**6


def test_stages_are_told_apart_and_the_odd_rank_comes_first():
    noise = random.Random(0)
    times = [10 * (rank // 256) + noise.gauss(0, 0.2) + 5 * (rank == 700) for rank in range(1024)]
    found = find_cohorts(range(1024), lambda rank: [times[rank]], 8)
    told = [(format_numbers(each.members), each.is_outlier) for each in found]
    others = ["0-255", "256-511", "512-699,701-767", "768-1023"]
    assert told == [("700", True), *((each, False) for each in others)]


def test_a_wide_spread_with_no_gap_is_still_split():
    found = find_cohorts(range(1024), lambda rank: [rank / 100], 8)
    assert max(len(each.members) for each in found) <= 400


@given(st.lists(st.tuples(st.floats(0, 99), st.floats(0, 99)), max_size=40), st.integers(1, 9))
def test_every_rank_is_in_one_cohort_and_they_fit(figures, max_lines):
    found = find_cohorts(range(len(figures)), figures.__getitem__, max_lines)
    assert sorted(rank for each in found for rank in each.members) == list(range(len(figures)))
    assert len(found) <= max_lines and all(each.typical in each.members for each in found)


@pytest.mark.parametrize(
    ("numbers", "told"),
    [
        ([3, 0, 1, 2, 8], "0-3,8"),
        (range(5, 1024, 8), "5,13,…,1021"),
        ([n * n for n in range(2, 32)], "4,9,16,25,36,49,… (30 in all)"),
    ],
)
def test_a_list_of_ranks_stays_short(numbers, told):
    assert format_numbers(numbers) == told


def test_a_job_in_which_everything_differs_still_fits():
    noise = random.Random(0)
    rows = [
        RankRow(
            rank, rank // 64, rank, 9, 100 * MS, *(noise.randrange(50 * MS) for _ in "123"), 0.5
        )
        for rank in range(1024)
    ]
    late = [Straggler(rank, MS, "unknown", None, 1, None, None) for rank in range(3, 1024, 7)]
    lines = render_text(ranks_blocks(Ranks(rows, late, Notes()), Display(16)), 100).splitlines()
    assert len(lines) <= 22 and max(map(len, lines)) <= 100
    counts = [line.split()[1] for line in lines[lines.index("") + 2 : -1]]
    assert sum(int(count.replace(",", "")) for count in counts) == 1024


def test_a_note_on_every_file_does_not_hide_the_others():
    notes = [Note("truncated", f"rank{rank}.json stops short") for rank in range(1024)]
    lines = [line.plain for line in note_lines([*notes, Note("other", "mind this")], 4)]
    assert lines == [
        "warning: rank0.json stops short (and 1,023 more like it)",
        "warning: mind this",
    ]


def test_watch_groups_ranks_and_sees_a_log_change(tmp_path, cli):
    for rank in range(100):
        write_rank(tmp_path, rank, 100, {"input" if rank == 61 else "backward_wait": 20})
    lines = [line.split() for line in cli("watch", tmp_path, "--once").out.splitlines()]
    first = next(at for at, words in enumerate(lines) if words[:1] == ["ranks"]) + 1
    assert [words[:2] for words in lines[first:-1]] == [["61", "1"], ["0-60,62-99", "99"]]
    assert len(json.loads(cli("watch", tmp_path, "--json").out)["rows"]) == 100
    write_rank(tmp_path, 7, 100, {"input": 40})
    assert read_job(tmp_path).slow_rank.rank == 7
