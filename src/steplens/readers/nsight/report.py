"""Only NVIDIA's own tool can read a `.nsys-rep`."""

import shlex
import shutil
import subprocess
from pathlib import Path

from steplens.core.errors import SteplensError, os_reason

_MAGIC = b"NVIDIA Tegra Profiler Report"
SUFFIXES = (".nsys-rep", ".qdrep")


def is_report(start: bytes, name: str) -> bool:
    return start.startswith(_MAGIC) or (name.endswith(SUFFIXES) and bool(start))


def export_report(report: Path, shown_as: Path, output: Path) -> None:
    """`shown_as` is the report as the user knows it."""
    by_hand = shlex.join(_command("nsys", shown_as, shown_as.with_suffix(".sqlite")))
    if not (tool := shutil.which("nsys")):
        raise SteplensError(
            f"it is an Nsight report, and nsys is not installed here; run `{by_hand}` where it "
            "is, and pass the result"
        )
    try:
        command = _command(tool, report.absolute(), output)
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise SteplensError(f"nsys cannot be run ({os_reason(error)}); try `{by_hand}`") from None
    if done.returncode or not output.exists():
        said = (done.stderr or done.stdout).decode(errors="replace").strip().rpartition("\n")[2]
        raise SteplensError(f"nsys could not export it ({said[:200]}); try `{by_hand}`")


def _command(tool: str, report: Path, output: Path) -> list[str]:
    return [tool, "export", "--type", "sqlite", "--output", str(output), str(report)]
