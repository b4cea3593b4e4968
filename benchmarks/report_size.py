"""The size of the report on each shape of input, and what it leaves out. Exits 1 at 10 MB or more.

    python benchmarks/report_size.py FOLDER MEGABYTES [INPUT...]

FOLDER gets the inputs and the reports. An INPUT is a name in `benchmarks/inputs`, or a path.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))
from measure import measure

from benchmarks.inputs import SHAPES, generate
from tests.web.reports import report_data

LIMIT_BYTES = 10_000_000
MAX_SECONDS = 120


def main(folder: str, megabytes: str, *inputs: str) -> int:
    largest = 0
    for name in inputs or SHAPES:
        is_path = Path(name).exists()
        trace = Path(name) if is_path else generate(name, float(megabytes), Path(folder))
        report = Path(folder, f"{trace.stem}.html")
        command = [sys.executable, "-m", "steplens", "report", str(trace), "-o", str(report)]
        try:
            cost = measure([*command, "--overwrite"], max_seconds=MAX_SECONDS)
        except TimeoutError:
            print(f"{trace.name:30} not done after {MAX_SECONDS} s", flush=True)
            continue
        size = report.stat().st_size
        largest = max(largest, size)
        print(f"{trace.name:30} {size / 1e6:5.2f} MB  {cost}", flush=True)
        for each in report_data(report)["excerpts"]:
            print(f"    {each['title']}: {each['detail']}. {' '.join(each['remarks'])}")
    return int(largest >= LIMIT_BYTES)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
