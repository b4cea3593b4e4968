"""Writes a run, or a cut of it, without ever losing what was there."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, cast

from isal import igzip

from steplens.analysis.cut import cut
from steplens.core.atomic import replacing, writing
from steplens.core.errors import SteplensError, one_of
from steplens.core.progress import Progress
from steplens.core.units import parse_time_range
from steplens.store.dataset import Dataset, Part
from steplens.store.manifest import MANIFEST_NAME
from steplens.store.saved import write_saved
from steplens.views.chrome import write_chrome

# Whoever asks for one of these would be surprised to get a folder of that name.
_OTHER_FORMATS = (".csv", ".html", ".parquet", ".pftrace", ".tar", ".txt", ".zip", ".zst")


def export(
    dataset: Dataset,
    output: Path,
    format: str | None,
    time: str | None,
    overwrite: bool,
    progress: Progress,
) -> tuple[Dataset, str]:
    """Gives what was written, and in which format."""
    is_json = output.name.lower().endswith((".json", ".gz"))
    if not format and (output.name == "-" or output.suffix.lower() in _OTHER_FORMATS):
        raise SteplensError(
            f"cannot export to {output}; name a .json or .json.gz file, or a folder"
        )
    format = one_of(format or ("chrome" if is_json else "run"), ("chrome", "run"))
    window = parse_time_range(time) if time else None
    dataset = replace(cut(dataset, window), helpers=_cut_helpers(dataset, window))
    progress.begin("Writing", sum(part.info.entries for part in dataset.with_helpers().parts))
    with writing(output):
        target = output.resolve()
        _check_target(dataset, target, format, overwrite)
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as draft:
            if format == "run":
                write_saved(dataset, draft, progress)
            else:
                is_gzip = target.suffix.lower() == ".gz"
                with _open_gzip(draft) if is_gzip else draft.open("wb") as file:
                    write_chrome(dataset, file, progress)
    return dataset, format


def _cut_helpers(dataset: Dataset, window: tuple[int, int] | None) -> tuple[Part, ...]:
    if not dataset.helpers:
        return ()
    try:
        return cut(replace(dataset, parts=dataset.helpers), window).parts
    except SteplensError:
        return ()  # they have no event in the window


@contextmanager
def _open_gzip(path: Path) -> Iterator[IO[bytes]]:
    # With no name in the header, or unpacking could restore the draft's.
    with path.open("wb") as file, igzip.IGzipFile("", "wb", fileobj=file) as packed:  # type: ignore[no-untyped-call]
        yield cast(IO[bytes], packed)


def _check_target(dataset: Dataset, target: Path, format: str, overwrite: bool) -> None:
    if not target.exists():
        return
    root = Path(dataset.path).resolve()
    sources = (root / part.source for part in dataset.with_helpers().parts)
    if root.is_relative_to(target) or any(source.is_relative_to(target) for source in sources):
        raise SteplensError(f"{target} is, or holds, the input; choose another output")
    if not (target.is_dir() if format == "run" else target.is_file()):
        wanted = "a folder" if format == "run" else "a plain file"
        raise SteplensError(f"{target} exists and is not {wanted}; choose another output")
    if not (any(target.iterdir()) if target.is_dir() else target.stat().st_size):
        return
    if target.is_dir() and not _is_only_a_saved_run(target):
        raise SteplensError(f"{target} holds more than a saved run; choose another output")
    if not overwrite:
        raise SteplensError(f"{target} exists; choose another output, or pass --overwrite")


def _is_only_a_saved_run(folder: Path) -> bool:
    files = {path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir()}
    tables = {path for path in files if path.match("*/rank*-capture*.parquet")}
    return files - tables == {Path(MANIFEST_NAME)}
