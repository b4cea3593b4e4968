"""Picks one format from a folder that has several. Two profilers never add up to one run."""

from collections import defaultdict
from collections.abc import Sequence

from steplens.core.notes import Notes
from steplens.fs.url import Location
from steplens.ingest.candidates import Candidate
from steplens.store.capture import FLIGHT_RECORD, MEMORY_SNAPSHOT

_JSON_OF_XPLANE = ".trace.json.gz"
_PERFETTO = "perfetto_trace"
_FAMILIES = {"chrome": "pytorch", "xplane-json": "xplane", "paddle-protobuf": "paddle"}
# Of two forms of one capture, these have less in them.
_LESSER = ("xplane-json", "paddle")
_SAME_INSTANT_NS = 1000


def json_beside_xplanes(files: list[Location]) -> dict[Location, Location]:
    """Each JSON export that lies beside its XPlane, and that XPlane."""
    xplanes = {
        (f.parent, f.name.partition(".xplane.pb")[0]): f for f in files if ".xplane.pb" in f.name
    }
    return {
        file: xplanes[key]
        for file in files
        if (key := (file.parent, file.name.removesuffix(_JSON_OF_XPLANE))) in xplanes
        and ".xplane.pb" not in file.name
    }


def one_format(
    candidates: Sequence[Candidate], wanted: str | None, notes: Notes
) -> list[Candidate]:
    """That of a file with `wanted` in its path; else a timeline before a dump, then the newest."""
    by_family = defaultdict(list)
    for candidate in _without_second_forms(candidates, notes):
        by_family[_FAMILIES.get(candidate.format, candidate.format)].append(candidate)
    *others, chosen = sorted(
        by_family,
        key=lambda family: (
            bool(wanted and any(wanted in str(each.location) for each in by_family[family])),
            family not in (MEMORY_SNAPSHOT, FLIGHT_RECORD),
            any(each.format != "chrome" for each in by_family[family]),
            max(each.time_ns for each in by_family[family]),
        ),
    )
    if others and not wanted:
        found = (f"{family} ({by_family[family][-1].location})" for family in others)
        notes.warn(
            "other_formats",
            f"took the {chosen} files; for others, add @FILE to the path: {'; '.join(found)}",
            len(others),
        )
    return by_family[chosen]


def _without_second_forms(candidates: Sequence[Candidate], notes: Notes) -> list[Candidate]:
    formats = {candidate: candidate.format for candidate in candidates}
    fuller = defaultdict(list)
    for candidate, format_ in formats.items():
        is_named_json = format_ == "xplane-json" and candidate.stem != _PERFETTO
        if format_ in ("xplane", "paddle-protobuf") or is_named_json:
            fuller[candidate.location.parent, _FAMILIES.get(format_, format_)].append(candidate)

    def repeats(candidate: Candidate, format_: str) -> bool:
        beside = fuller.get((candidate.location.parent, _FAMILIES.get(format_, format_)), [])
        if format_ == "paddle":
            return any(abs(o.time_ns - candidate.time_ns) <= _SAME_INSTANT_NS for o in beside)
        return any(candidate.stem in (o.stem, _PERFETTO) for o in beside if o != candidate)

    kept = [
        c for c, format_ in formats.items() if format_ not in _LESSER or not repeats(c, format_)
    ]
    notes.inform(
        "duplicate_capture",
        "{n} JSON {file repeats|files repeat} another file beside it; read once",
        len(formats) - len(kept),
    )
    return kept
