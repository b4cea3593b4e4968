"""Every analysis gives its notes, a figure and a notebook view, and follows from a declaration."""

import copy
import pickle
import runpy
import warnings
from pathlib import Path

import polars as pl
import pytest
from plotly.graph_objects import Figure
from polars.testing import assert_frame_equal

import steplens
from steplens.api.results import METHODS
from steplens.ingest.library import Library
from steplens.readers.rules import TraceRules
from steplens.web.pages import registry as pages
from steplens.web.results import ServedRun
from tests import traces
from tests.web.conftest import HOSTILE, hostile

pytestmark = pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")

ARGUMENTS = {"sql": ["select name, duration_ns from events"]}
CALLS = [
    # `replay_op` writes a file, and has tests of its own.
    *((name, {}) for name in METHODS if name != "replay_op"),
    *(("path", {"by": by}) for by in ("step", "rank", "kind")),
    ("ops", {"by": "stack"}),
    ("roofline", {"by": "rank"}),
    ("steps", {"rank": 0}),
]
every_call = pytest.mark.parametrize(("name", "options"), CALLS, ids=str)


def call(run, name, options):
    return getattr(run, name)(*ARGUMENTS.get(name, ()), **options)


@pytest.fixture
def job(tmp_path):
    """Two ranks with memory events, shapes, stacks, and markup in their names."""
    shapes = {"Input Dims": [[2, 64, 64], [2, 64, 64]], "Input type": ["float", "float"]}
    matmul = [traces.op("aten::bmm", 95, 2, shapes), traces.launch(999, 95)]
    events = [*hostile(), *matmul, traces.kernel("gemm", 97, 2, 999)]
    for rank in range(2):
        traces.write(tmp_path / f"job/{rank}.json", events, rank=rank)
    return tmp_path / "job"


@every_call
def test_each_analysis_has_the_notes_of_its_command(job, cli, name, options):
    notes = call(steplens.open(job), name, options).notes
    command = "ranks" if name == "stragglers" else name
    flags = (
        ["--rank", 0]
        if "rank" in options
        else ["--by", "stack"]
        if name == "ops" and options
        else []
    )
    printed = cli(command, job, *ARGUMENTS.get(name, ()), *flags, "--json").json["notes"]
    assert list(map(vars, notes)) == printed


@every_call
def test_each_analysis_has_a_figure_and_an_escaped_view(job, name, options):
    result = call(steplens.open(job), name, options)
    figure = result.figure()
    assert isinstance(figure, Figure) and "<img" not in str(figure.data)
    # This job is no server's, and is not compiled by XLA.
    assert bool(figure.data) == (name not in ("serving", "buffers"))
    html = result._repr_html_()
    assert html.startswith('<div class="steplens"') and "<img" not in html and "<a " not in html
    if name in ("ops", "kernels", "sql"):
        assert "&lt;img" in html


@pytest.mark.parametrize("events", [[traces.op("a", 0, 5)], [traces.kernel("k", 0, 5)]])
@every_call
def test_a_bare_trace_still_has_them(tmp_path, events, name, options):
    result = call(steplens.open(traces.write(tmp_path / "t.json", events)), name, options)
    figure = result.figure()
    assert figure.data or figure.layout.annotations[0].text == "Nothing to draw."
    assert result._repr_html_()


def test_the_figures_are_the_pages_own(job):
    run = steplens.open(job)
    served = ServedRun.of(Library(job, TraceRules.load()), ".")
    blocks = [block for page in pages.REPORT_PAGES for block in page(served)]
    drawn = [Figure(block["figure"]).data for block in blocks if block["type"] == "figure"]
    results = [run.summary(), run.steps(), run.steps(rank=0), run.ranks(), run.ops(by="stack")]
    results += [run.kernels(copies=True), run.roofline(), run.memory()]
    assert [result.figure().data in drawn for result in results] == [True] * len(results)


def test_the_view_says_what_the_terminal_says(cli):
    html = steplens.open(traces.DEMO).ranks()._repr_html_()
    headline = cli("ranks", traces.DEMO).out.splitlines()[0]
    assert headline.startswith("Rank 2 is last") and headline[:30] in html and "<table>" in html


def test_a_result_is_a_polars_frame(job):
    frame = steplens.open(job).ops()
    plain = pl.DataFrame(frame.to_dicts(), frame.schema)
    assert isinstance(frame, pl.DataFrame) and HOSTILE in frame["name"]
    assert_frame_equal(frame, plain)
    assert_frame_equal(plain, frame)
    assert frame.equals(plain) and plain.equals(frame) and repr(frame) == repr(plain)
    assert_frame_equal(pickle.loads(pickle.dumps(frame)), plain)
    assert b"steplens" not in pickle.dumps(frame)


def test_a_derived_or_changed_frame_has_no_stale_view(job):
    frame = steplens.open(job).ops()
    derived = [
        frame.filter(pl.col("calls") > 6),
        frame.select("name"),
        frame.head(1),
        frame[1:],
        frame["name", "calls"],
        frame.sort("name"),
        frame.sample(2),
        frame.vstack(frame),
        pl.concat([frame, frame]),
        copy.deepcopy(frame),
        pickle.loads(pickle.dumps(frame)),
    ]
    assert {type(each) for each in derived} == {pl.DataFrame}
    frame[0, "calls"] = 12345
    assert "12345" in frame._repr_html_() and 'class="steplens"' not in frame._repr_html_()


def test_a_frame_warns_of_its_own_notes_only_and_at_the_callers_line(job):
    run = steplens.open(job)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert "no_such_rank" in [note.kind for note in run.steps(rank="0,9").notes]
        assert not caught
        frame = run.roofline()
    assert caught and {each.filename for each in caught} == {__file__}
    assert {str(each.message) for each in caught} <= {note.message for note in frame.notes}


def test_wrong_arguments_are_refused(job):
    run = steplens.open(job)
    with pytest.raises(TypeError, match=r"Run\.steps.*phases"):
        run.steps(phases=True)
    with pytest.raises(TypeError):
        run.ops("shape")
    with pytest.raises(steplens.SteplensError, match="use op or rank"):
        run.roofline(by="colour")


def test_the_stubs_match_the_declarations():
    pytest.importorskip("ruff")
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/update_stubs.py"))
    assert script["STUBS"].read_text() == script["stubs"](), "run scripts/update_stubs.py"
