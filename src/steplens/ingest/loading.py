"""Opens a run, by the four stages of ingest."""

from steplens.core.notes import Notes
from steplens.core.numbers import Numbers
from steplens.core.progress import Progress
from steplens.core.workers.scheduler import Scheduler
from steplens.fs.url import Location
from steplens.ingest.assemble import assemble
from steplens.ingest.assemble.grouping import group_into_runs
from steplens.ingest.discover import discover
from steplens.ingest.parse import parse
from steplens.ingest.parse.cached import ParseContext
from steplens.ingest.select import Selection, select
from steplens.readers.rules import TraceRules
from steplens.store.cache import Cache
from steplens.store.dataset import Dataset


def load(
    path: Location,
    rules: TraceRules,
    progress: Progress,
    rank: Numbers = None,
    scheduler: Scheduler | None = None,
) -> Dataset:
    """Opens the newest run under `path`, or the one that `path@text` names.

    Ranks other than `rank` may be left out, where that saves a download.
    """
    context = ParseContext(Cache(), rules, progress, scheduler)
    notes = Notes()
    discovery = discover(path, context.cache, notes)
    selection = select(discovery, rank, context.cache)
    grouping = group_into_runs(discovery, parse(discovery, selection.files, context))
    if not selection.is_confirmed_by(grouping.runs):
        selection = Selection(discovery.traces)
        grouping = group_into_runs(discovery, parse(discovery, selection.files, context))
    return assemble(discovery, selection, grouping, context, notes)
