"""One rank's checks, in a process of their own, since hardware can hang or crash it."""

import json
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from steplens.core.errors import SteplensError
from steplens.core.versions import require_supported
from steplens.doctor import hardware_checks, setup_checks, tool_checks
from steplens.doctor.job import DoctorJob, PeerFailedError, PeerSilentError
from steplens.doctor.orders import Journal, WorkerOrders
from steplens.doctor.results import CheckResult, merge_results, name_ranks
from steplens.record.environment import describe_error, job_settings, without_secrets

CHECKS: dict[str, Callable[[DoctorJob], CheckResult]] = {
    "versions": setup_checks.check_versions,
    "ranks": setup_checks.check_ranks,
    "folder": setup_checks.check_folder,
    "rates": hardware_checks.check_rates,
    "devices": hardware_checks.check_devices,
    "links": hardware_checks.check_links,
    "sensors": tool_checks.check_sensors,
    "relayout": tool_checks.check_relayout,
    "checkpoint": tool_checks.check_checkpoint,
    "timing": tool_checks.check_timing,
    "graphs": tool_checks.check_graphs,
    "profiler": tool_checks.check_profiler,
}
_BACKENDS = {"torch": "_pytorch", "jax": "_xla"}
_JOIN_ADVICE = "Check that all ranks start, and can reach MASTER_ADDR and MASTER_PORT."


def main() -> None:
    orders = WorkerOrders(**json.loads(sys.argv[1]))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    warnings.simplefilter("ignore")
    journal = Journal(Path(orders.scratch))
    if job := _join(orders, journal):
        journal.add(settings=job.backend.settings())
        _run_checks(job, orders.checks, journal)
    journal.add(is_over=True)
    if job:
        job.leave()
    # A framework's shutdown can wait for ranks that have gone.
    os._exit(0)


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _join(orders: WorkerOrders, journal: Journal) -> DoctorJob | None:
    check = "versions"
    fix = None
    try:
        import_module(orders.framework)
        journal.add(settings=job_settings({}))
        require_supported(orders.framework)
        check = "ranks"
        fix = _JOIN_ADVICE
        journal.add(running=check)
        module = import_module(f"steplens.doctor.{_BACKENDS[orders.framework]}.backend")
        backend = module.join(orders.device_type, max(orders.deadline - time.time(), 1))
    except Exception as error:
        journal.add(result=asdict(CheckResult(check, "failed", _describe(error), fix)))
        return None
    return DoctorJob(backend, orders.deadline, Path(orders.scratch), Path(orders.shared))


def _run_checks(job: DoctorJob, names: list[str], journal: Journal) -> None:
    for name in names:
        journal.add(running=name)
        try:
            result = run_check(job, name, journal)
        except PeerSilentError as error:
            fix = (
                "Look at that rank's output, or raise --timeout."
                if error.ranks
                else "Raise --timeout."
            )
            journal.add(result=asdict(CheckResult(name, "failed", f"{error}.", fix, error.ranks)))
            return
        journal.add(result=asdict(result))
        if name == "ranks" and result.status == "failed":
            return


def run_check(job: DoctorJob, name: str, journal: Journal) -> CheckResult:
    """Runs a check on all ranks, and gives each the same result."""
    try:
        try:
            own = asdict(CHECKS[name](job))
        except (PeerFailedError, PeerSilentError):
            raise
        except Exception as error:
            # The others may be stuck in a collective, and never come to hear of it.
            failure = time.time(), _describe(error)
            journal.add(error=[name, failure[1]])
            job.gather(error=failure)
        return merge_results([CheckResult(**each) for each in job.gather(own)])
    except PeerFailedError as failure:
        ranks = failure.ranks
        where = f"On {name_ranks(ranks)}: " if len(ranks) < job.backend.world_size else ""
        return CheckResult(name, "failed", f"{where}{failure}", tool_checks.REPORT_IT, ranks)


def _describe(error: Exception) -> str:
    first = (
        without_secrets(str(error)) if isinstance(error, SteplensError) else describe_error(error)
    )
    # NCCL's errors end with their cause.
    _, has_cause, cause = str(error).partition("Last error:")
    return f"{first}: {without_secrets(cause.strip())}." if has_cause else f"{first}."
