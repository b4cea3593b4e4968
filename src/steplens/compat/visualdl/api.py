"""VisualDL's profiler routes and their JSON envelope, for a server and for use in a process.

As in VisualDL, an unknown run gives `[]`, and an unknown worker or span gives null.
"""

import gzip
import io
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TypeAlias

import msgspec

from steplens.compat.visualdl import comparison, kernels, memory, operators, overview
from steplens.compat.visualdl.overview import ALL, Workers
from steplens.compat.visualdl.profile import VIEWS, Profile
from steplens.compat.visualdl.protocol import NS_PER_UNIT, Query, descriptions
from steplens.core.errors import SteplensError
from steplens.core.notes import valid_utf8
from steplens.core.numbers import natural_key, whole_number
from steplens.core.progress import Progress
from steplens.export.chrome import write_chrome
from steplens.ingest.captures import CaptureMeta
from steplens.ingest.library import Library, ListedRun, ResultCache
from steplens.readers.paddlepaddle import JSON_FORMAT as PADDLE_JSON
from steplens.readers.paddlepaddle import SPAN
from steplens.readers.rules import TraceRules
from steplens.store.dataset import Dataset, Part

Folder: TypeAlias = str | Path
Response: TypeAlias = tuple[str | bytes, str, dict[str, str] | None]

_OK = 0
_NO_SUCH_ROUTE = 1
_FAILED = -1
_MIME_TYPE = "application/json"
_DISTRIBUTED = "Distributed"
_PADDLE_FILE = re.compile(r"(.+)_time_.*\.paddle_trace\.")
# A profile holds several columns as long as its events.
_MAX_PROFILES = 8


@dataclass(frozen=True)
class WorkerSpan:
    worker: str
    span: str
    views: list[str]
    part: Part


@dataclass(frozen=True)
class OpenRun:
    listed: ListedRun
    dataset: Dataset
    entries: list[WorkerSpan]
    """Sorted by worker, and then by span."""
    profiles: ResultCache

    def workers(self, view: str) -> list[str]:
        return list(dict.fromkeys(each.worker for each in self.entries if view in each.views))

    def entry(self, worker: str, span: str) -> WorkerSpan | None:
        return next((e for e in self.entries if (e.worker, e.span) == (worker, span)), None)

    def profile(self, entry: WorkerSpan) -> Profile:
        key = self.listed, entry.worker, entry.span
        return self.profiles.get(key, lambda: Profile(entry.part))


@dataclass(frozen=True)
class ProfilerReply:
    body: bytes
    """The envelope as JSON, not compressed."""
    is_gzipped: bool
    """Whether VisualDL always sends this route compressed."""


class Catalog:
    """Our runs, ranks and captures under VisualDL's names: runs, workers and spans."""

    def __init__(self, folders: Mapping[str, Library]) -> None:
        """`folders` is keyed by each log folder as it was spelled, which starts its runs' names."""
        self._folders = folders
        self._profiles = ResultCache(_MAX_PROFILES)

    def call(self, route: str, params: Mapping[str, str]) -> ProfilerReply:
        if route not in ROUTES:
            return ProfilerReply(_envelope(_NO_SUCH_ROUTE, "api not found"), is_gzipped=False)
        try:
            body = _envelope(_OK, data=ROUTES[route](self, Query(params)))
        except SteplensError as error:
            body = _envelope(_FAILED, str(error))
        except Exception as error:
            # A bug keeps its traceback, and the client still gets the envelope that it can show.
            logging.getLogger(__name__).exception("%s failed", route)
            body = _envelope(_FAILED, f"steplens failed on {route} ({error!r}); please report it")
        return ProfilerReply(body, route in GZIPPED)

    def names(self) -> list[str]:
        listed = self._listed(refresh=True)
        return [name for name, library, run in listed if not _is_one_worker(library, run)]

    def open(self, wanted: str) -> OpenRun | None:
        """Opens a run by VisualDL's name or by ours. Neither is ever used as a path."""
        for refresh in (False, True):
            listed = list(self._listed(refresh))
            found = [(library, run) for name, library, run in listed if name == wanted]
            found += [(library, run) for _, library, run in listed if run.name == wanted]
            if found:
                return self._open(*found[0])
        return None

    def _listed(self, refresh: bool) -> Iterator[tuple[str, Library, ListedRun]]:
        for folder, library in self._folders.items():
            for name, run in library.runs(refresh).items() if library.exists() else ():
                # A path object would tidy the spelling.
                yield folder if name == "." else os.path.join(folder, name), library, run  # noqa: PTH118

    def _open(self, library: Library, run: ListedRun) -> OpenRun:
        def open_run() -> OpenRun:
            dataset = library.dataset(run.name)
            return OpenRun(run, dataset, _entries(dataset), self._profiles)

        return library.cached([run.name], self, open_run)


def _is_one_worker(library: Library, run: ListedRun) -> bool:
    """Whether it is a Paddle file that is listed alone as well as in its folder's run."""
    folder = str(PurePosixPath(run.name).parent)
    is_paddle = _PADDLE_FILE.match(run.path.name) is not None
    return is_paddle and folder != run.name and folder in library.runs()


def _entries(dataset: Dataset) -> list[WorkerSpan]:
    workers = _worker_of_rank(dataset)
    latest = {}
    for part, (span, views) in zip(dataset.parts, dataset.map(_span_and_views), strict=True):
        named = _PADDLE_FILE.match(PurePosixPath(part.source).name)
        worker = named[1] if named else workers[part.rank]
        # Of two files with the same worker and span, the later one wins.
        latest[worker, span] = WorkerSpan(worker, span, views, part)
    return sorted(latest.values(), key=lambda each: (natural_key(each.worker), int(each.span)))


def _span_and_views(part: Part) -> tuple[str, list[str]]:
    profile = Profile(part)
    span = whole_number(profile.window.get(SPAN))
    return str(part.capture if span is None else span), profile.views()


def _worker_of_rank(dataset: Dataset) -> dict[int, str]:
    """Names each rank after its files, or `rankN` if their names do not tell the ranks apart."""
    named = {
        (part.rank, CaptureMeta(PurePosixPath(part.source), None, None, 0).worker)
        for part in dataset.parts
    }
    if len(named) == len(dataset.ranks) == len({name for _, name in named if name}):
        return dict(named)
    return {rank: f"rank{rank}" for rank in dataset.ranks}


Route: TypeAlias = Callable[[Catalog, Query], object]


def create_profiler_api_call(
    logdir: Folder | Iterable[Folder],
) -> Callable[[str, Mapping[str, object]], Response]:
    """Returns `call(route, args)`, which returns the body, its MIME type and any headers.

    The body is JSON text, or gzipped bytes where the headers say so.
    """
    folders: Iterable[Folder] = [logdir] if isinstance(logdir, str | Path) else logdir
    rules = TraceRules.load()
    catalog = Catalog({name: Library(Path(name), rules) for name in map(str, folders) if name})

    def call(path: str, args: Mapping[str, object]) -> Response:
        params = {name: str(value) for name, value in args.items() if value is not None}
        reply = catalog.call(path, params)
        if reply.is_gzipped:
            return gzip.compress(reply.body, 1), _MIME_TYPE, {"content-encoding": "gzip"}
        return reply.body.decode(), _MIME_TYPE, None

    return call


def _envelope(status: int, message: str = "", data: object = None) -> bytes:
    return msgspec.json.encode({"status": status, "msg": valid_utf8(message), "data": data})


def _run_route(answer: Callable[[OpenRun, Query], object]) -> Route:
    def route(catalog: Catalog, query: Query) -> object:
        run = catalog.open(query.text("run"))
        return answer(run, query) if run else []

    return route


def _entry_route(answer: Callable[[OpenRun, WorkerSpan, Query], object]) -> Route:
    def with_run(run: OpenRun, query: Query) -> object:
        entry = run.entry(query.text("worker"), query.text("span"))
        return answer(run, entry, query) if entry else None

    return _run_route(with_run)


def _profile_route(answer: Callable[[Profile, Query], object]) -> Route:
    return _entry_route(lambda run, entry, query: answer(run.profile(entry), query))


def _span_route(answer: Callable[[Workers, Query], object]) -> Route:
    def with_run(run: OpenRun, query: Query) -> object:
        entries = [entry for entry in run.entries if entry.span == query.text("span")]
        # One at a time, so that memory does not grow with the number of workers.
        workers = ((e.worker, run.profile(e)) for e in entries if _DISTRIBUTED in e.views)
        return answer(workers, query) if entries else None

    return _run_route(with_run)


def _pair_route(pairing: comparison.Pairing, formatter: comparison.Formatter) -> Route:
    def route(catalog: Catalog, query: Query) -> object:
        profiles = []
        for side in comparison.SIDES:
            if not (run := catalog.open(query.text(f"{side}_run"))):
                return []
            if entry := run.entry(query.text(f"{side}_worker"), query.text(f"{side}_span")):
                profiles.append(run.profile(entry))
        if len(profiles) < len(comparison.SIDES):
            return None
        return formatter(pairing(profiles[0], profiles[1], query), query.unit)

    return route


def _workers(catalog: Catalog, query: Query) -> list[str]:
    if query.text("view") == _DISTRIBUTED:
        return [ALL]
    run = catalog.open(query.text("run"))
    return run.workers(query.text("view")) if run else []


def _spans(run: OpenRun, query: Query) -> list[str]:
    spans = {each.span for each in run.entries if query.text("worker") in (ALL, each.worker)}
    return sorted(spans, key=int)


def _environment(run: OpenRun, entry: WorkerSpan, query: Query) -> object:
    return overview.environment(run.profile(entry), len(run.workers("Overview")))


def _trace(run: OpenRun, entry: WorkerSpan, query: Query) -> msgspec.Raw:
    """Returns the capture as trace events, for the client's own timeline."""
    part = entry.part
    if source := _paddle_source(run, part):
        return source
    alone = replace(run.dataset, origin_ns=part.info.origin_ns, parts=(replace(part, offset_ns=0),))
    write_chrome(alone, written := io.BytesIO(), Progress())
    return msgspec.Raw(written.getvalue())


def _paddle_source(run: OpenRun, part: Part) -> msgspec.Raw | None:
    """Returns Paddle's own file unchanged, if it is a listed one and is whole, plain JSON."""
    if not isinstance(root := run.listed.path, Path):
        return None
    path = root if root.is_file() else root / part.source
    is_listed = any(stamp.path == path for stamp in run.listed.files)
    if part.info.format != PADDLE_JSON or part.info.is_export or not is_listed:
        return None
    try:
        return msgspec.json.decode(path.read_text("utf-8"), type=msgspec.Raw)
    except (OSError, ValueError, RecursionError):
        return None


ROUTES: dict[str, Route] = {
    "runs": lambda catalog, _: catalog.names(),
    "component_tabs": lambda catalog, _: ["profiler"] if catalog.names() else [],
    "timeunits": lambda *_: list(NS_PER_UNIT),
    "descriptions": lambda _, query: descriptions(query.params.get("lang")),
    "views": _run_route(lambda run, _: [view for view in VIEWS if run.workers(view)]),
    "workers": _workers,
    "spans": _run_route(_spans),
    "overview/environment": _entry_route(_environment),
    "overview/model_perspective": _profile_route(overview.model_perspective),
    "overview/model_perspective_perstep": _profile_route(overview.model_perspective_perstep),
    "overview/event_type_perspective": _profile_route(overview.event_type_perspective),
    "overview/event_type_model_perspective": _profile_route(overview.event_type_model_perspective),
    "overview/userdefined_perspective": _profile_route(overview.userdefined_perspective),
    "operator/pie": _profile_route(operators.pie),
    "operator/pie_expand": _profile_route(operators.pie_expand),
    "operator/table": _profile_route(operators.table),
    "operator/stack_table": _profile_route(operators.stack_table),
    "kernel/pie": _profile_route(kernels.pie),
    "kernel/tensorcore_pie": _profile_route(kernels.tensorcore_pie),
    "kernel/table": _profile_route(kernels.table),
    "distributed/info": _span_route(overview.distributed_info),
    "distributed/steps": _span_route(overview.distributed_steps),
    "distributed/histogram": _span_route(overview.distributed_histogram),
    "trace": _entry_route(_trace),
    "memory/devices": _profile_route(memory.devices),
    "memory/curve": _profile_route(memory.curve),
    "memory/memory_events": _profile_route(memory.memory_events),
    "memory/op_memory_events": _profile_route(memory.op_memory_events),
    "comparison/phase": _pair_route(comparison.by_phase, comparison.chart),
    "comparison/phase_diff": _pair_route(comparison.by_phase, comparison.difference),
    "comparison/phase_table": _pair_route(comparison.by_phase, comparison.table),
    "comparison/phase_inner": _pair_route(comparison.by_operator, comparison.chart),
    "comparison/phase_diff_inner": _pair_route(comparison.by_operator, comparison.difference),
    "comparison/phase_table_inner": _pair_route(comparison.by_operator, comparison.table),
}
GZIPPED = ("trace", "memory/curve", "memory/memory_events", "memory/op_memory_events")
