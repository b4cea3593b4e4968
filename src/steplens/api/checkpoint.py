"""The commands about checkpoints. Importing this loads nothing heavy."""

import re
from functools import partial
from typing import Annotated, Literal

from steplens.api.declaration import SCHEDULER_HELP, About, Answer, tool
from steplens.core.errors import SteplensError
from steplens.core.progress import Progress

_WHERE = "A checkpoint's folder, file or TensorFlow prefix, or an fsspec URL."
_Path = Annotated[str, About(_WHERE, positional=True)]
_Select = Annotated[
    list[str] | None, About("Only names that match this glob, or lie under it.", metavar="PATTERN")
]
_Drop = Annotated[list[str] | None, About("Leave out names that match.", metavar="PATTERN")]
_Memory = Annotated[str, About("A cap on the whole process. Default: 1GB.", metavar="SIZE")]
_Links = Annotated[bool, About("Also read files that are links out of the checkpoint's folder.")]


def _pairs(
    flag: str, given: list[str] | None, form: str, is_key_needed: bool = True
) -> dict[str, str]:
    """The first `=` divides each, unless it opens a regular expression's look-around."""
    pairs: dict[str, str] = {}
    for text in given or ():
        key, *rest = re.split(r"(?<!\(\?)(?<!\(\?<)=", text, maxsplit=1)
        key, value = (key, rest[0]) if rest else ("", key)
        if (is_key_needed and not key) or key in pairs:
            cause = "repeats an earlier one" if key in pairs else f"is not {form}"
            raise SteplensError(f"--{flag} {text!r} {cause}; see --help")
        pairs[key] = value
    return pairs


@tool("checkpoint list", default_top=40)
def list_(
    progress: Progress, path: _Path, select: _Select = None, follow_links: _Links = False
) -> Answer:
    """The names, shapes, dtypes, layouts and sizes in a checkpoint. It reads only the index."""
    from steplens import checkpoint
    from steplens.checkpoint._selection import chosen
    from steplens.views.checkpoint import list_view

    opened = checkpoint.open(path, follow_links=follow_links)
    rows = [opened.entries[name] for name in chosen(list(opened), select, None, path)]
    total = sum(row.bytes or 0 for row in rows)
    extra = {"format": opened.format, "ranks": opened.ranks, "bytes": total}
    return Answer.of_records(
        checkpoint.Entry, rows, partial(list_view, opened, rows), opened.notes, extra=extra
    )


@tool("checkpoint convert", default_top=20)
def convert(
    progress: Progress,
    source: Annotated[str, About(_WHERE, positional=True, metavar="SRC")],
    destination: Annotated[
        str, About("A new folder, .safetensors file or URL.", positional=True, metavar="DST")
    ],
    format: Annotated[
        Literal["dcp", "safetensors", "orbax"] | None,
        About("What to write. Default: safetensors if DST ends so, else the format of SRC."),
    ] = None,
    ranks: Annotated[
        int | None,
        About("Split first axes this many ways. Default: as before for dcp, else 1.", metavar="N"),
    ] = None,
    mesh: Annotated[
        str | None, About("The ranks as named axes, as dp=2,tp=4. Default: one, called ranks.")
    ] = None,
    layout: Annotated[
        list[str] | None,
        About("As '*.o_proj.weight=*,tp'. The first match counts.", metavar="PATTERN=LAYOUT"),
    ] = None,
    select: _Select = None,
    drop: _Drop = None,
    rename: Annotated[
        list[str] | None, About(r"As '^model\.='. Each applies in turn.", metavar="REGEX=TEXT")
    ] = None,
    cast: Annotated[
        list[str] | None,
        About("All floats, or those that match. Applies fp8 scales.", metavar="[PATTERN=]DTYPE"),
    ] = None,
    rank_state: Annotated[
        Literal["keep", "drop"] | None,
        About("What becomes of loader and RNG state when the number of ranks changes."),
    ] = None,
    max_file_size: Annotated[
        str | None, About("Of one safetensors file in a folder. Default: 5GB.", metavar="SIZE")
    ] = None,
    max_memory: _Memory = "1GB",
    dry_run: Annotated[bool, About("Show the plan and its cost, and write nothing.")] = False,
    overwrite: Annotated[bool, About("Replace a checkpoint at DST.")] = False,
    no_sync: Annotated[bool, About("Like cp, do not wait for the disk.")] = False,
    no_checksums: Annotated[bool, About("Take bytes that fail their checksum.")] = False,
    follow_links: _Links = False,
    scheduler: Annotated[str | None, About(SCHEDULER_HELP, metavar="ADDRESS")] = None,
) -> Answer:
    """Write a checkpoint in another format or layout. Run it again to resume after a kill."""
    from steplens.checkpoint import _convert
    from steplens.checkpoint._conversion.planning import Wishes
    from steplens.checkpoint._source import Source
    from steplens.views.checkpoint import conversion_view

    wishes = Wishes(
        ranks=ranks,
        mesh=mesh,
        layouts=_pairs("layout", layout, "PATTERN=LAYOUT"),
        select=select,
        drop=drop,
        rename=_pairs("rename", rename, "REGEX=TEXT"),
        cast=_pairs("cast", cast, "DTYPE", is_key_needed=False),
        rank_state=rank_state,
        max_file_size=max_file_size,
    )
    opened = Source.open(source, None, follow_links, not no_checksums)
    how = _convert.How(max_memory, dry_run, overwrite, not no_sync, scheduler=scheduler)
    done = _convert.run(opened, destination, format, wishes, how, progress)
    extra = {key: value for key, value in vars(done).items() if key not in ("rows", "notes")}
    return Answer.of_records(
        _convert.Converted, done.rows, partial(conversion_view, done), done.notes, extra=extra
    )


@tool("checkpoint verify", default_top=40)
def verify(
    progress: Progress,
    path: _Path,
    select: _Select = None,
    allow_nonfinite: Annotated[
        list[str] | None, About("These may hold NaN and Inf, as masks do.", metavar="PATTERN")
    ] = None,
    max_memory: _Memory = "1GB",
    follow_links: _Links = False,
) -> Answer:
    """Check coverage, copies, checksums, NaN and Inf. Exits 1 on a fault, 3 if any is unread."""
    from steplens.checkpoint import _verify
    from steplens.checkpoint._source import Source
    from steplens.views.checkpoint import verification_view

    source = Source.open(path, None, follow_links)
    found = _verify.run(source, select, allow_nonfinite, max_memory, progress)
    extra = {key: getattr(found, key) for key in ("ok", "entries", "bytes_read", "checksums")}
    return Answer.of_records(
        _verify.Problem,
        found.problems,
        partial(verification_view, found),
        found.notes,
        extra=extra | {"unchecked": list(map(vars, found.unchecked))},
        failed=bool(found.problems),
        unconfirmed=bool(found.unchecked),
    )


@tool("checkpoint diff", default_top=40)
def diff(
    progress: Progress,
    first: _Path,
    second: _Path,
    select: _Select = None,
    drop: _Drop = None,
    rename: Annotated[
        list[str] | None, About("Rename the first's entries beforehand.", metavar="REGEX=TEXT")
    ] = None,
    atol: Annotated[float | None, About("Allow this absolute difference, and any dtypes.")] = None,
    rtol: Annotated[float | None, About("Allow this share of the second's value.")] = None,
    max_memory: _Memory = "1GB",
    follow_links: _Links = False,
) -> Answer:
    """Compare two checkpoints of any formats bit for bit. Exits 1 if unequal, 3 if unread."""
    from steplens.checkpoint import _diff
    from steplens.checkpoint._source import Source
    from steplens.views.checkpoint import diff_view

    rules = _diff.Rules(select, drop, _pairs("rename", rename, "REGEX=TEXT"), atol, rtol)
    a, b = (Source.open(path, None, follow_links) for path in (first, second))
    found = _diff.run(a, b, rules, max_memory, progress)
    extra = {"same": found.same, "compared": found.compared}
    return Answer.of_records(
        _diff.Difference,
        found.differences,
        partial(diff_view, found, rules.is_exact),
        found.notes,
        extra=extra,
        failed=len(found.differences) > len(found.unchecked),
        unconfirmed=bool(found.unchecked),
    )
