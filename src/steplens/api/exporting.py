"""The command that writes a run out. Importing this loads nothing heavy."""

from pathlib import Path
from typing import Annotated, Literal

from steplens.api.declaration import About, Answer, Request, operation


@operation(route=False)
def export(
    request: Request,
    output: Annotated[Path, About("A .json or .json.gz file, or a new folder.", short="-o")],
    format: Annotated[Literal["chrome", "run"] | None, About("Default: by the name.")] = None,
    time: Annotated[str | None, About("Keep this stretch of the run, as 10ms-20ms.")] = None,
    overwrite: Annotated[bool, About("Replace an earlier export.")] = False,
) -> Answer:
    """Write Chrome JSON for Perfetto, or a saved run; whole, or cut by rank, step or time."""
    from steplens.export.run import export

    path = output.expanduser()
    written, chosen = export(request.dataset, path, format, time, overwrite, request.progress)
    files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
    size = sum(file.stat().st_size for file in files)
    what = "a saved run (a folder)" if chosen == "run" else "Chrome JSON for Perfetto"
    facts = {"format": chosen, "captures": len(written.parts)}
    return Answer.of_writing(output, size, request.notes(), [what], facts)
