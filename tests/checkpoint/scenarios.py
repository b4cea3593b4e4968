"""For jobs of several processes: each runs the same functions, and records which failed."""

import json
import multiprocessing
import re
import sys
import traceback

import pytest

from tests.checkpoint.samples import HERE


def names_in(module):
    """Without importing it, as that would import its framework."""
    return re.findall(r"^def (check_\w+)", (HERE / f"{module}.py").read_text(), re.MULTILINE)


def run(checks, folder, label, *arguments):
    outcomes = {}
    for check in checks:
        try:
            check(folder, *arguments)
            outcomes[check.__name__] = None
        except pytest.skip.Exception as skip:
            outcomes[check.__name__] = {"skipped": skip.msg}
        except (Exception, pytest.fail.Exception):
            outcomes[check.__name__] = traceback.format_exc()
            traceback.print_exc()
    (folder / f"outcomes-{label}.json").write_text(json.dumps(outcomes))


def fork(target, count, *arguments):
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=target, args=(n, count, *arguments)) for n in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        sys.exit(1)


def assert_passed(outcomes, name):
    assert outcomes[name]
    if all(isinstance(outcome, dict) for outcome in outcomes[name]):
        pytest.skip(outcomes[name][0]["skipped"])
    assert not any(outcomes[name]), next(filter(None, outcomes[name]))
