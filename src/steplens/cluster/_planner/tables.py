"""A plan as the rows and scalars that the `plan` command prints and a notebook shows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from steplens.cluster._planner.deployment import Serving
from steplens.cluster._planner.job import Training, TrainingJob
from steplens.cluster._planner.recipes import recipe
from steplens.cluster._planner.step import StepEstimate
from steplens.devices.hardware import Hardware, usable_bytes
from steplens.models.spec import ModelSpec

DEFAULT_TOP = 10


class PlanTable(NamedTuple):
    rows: list[dict[str, Any]]
    scalars: dict[str, Any]


def training_table(
    hardware: Hardware, model: ModelSpec, training: Training, steps: Sequence[StepEstimate]
) -> PlanTable:
    """`steps` has the best layout first. The scalars of a goal are left null."""
    usable = usable_bytes(hardware.device)
    first = TrainingJob(model, training, steps[0].parallelism)
    fits = steps[0].fits is not False
    scalars = {
        **_subject(hardware, model),
        "seq_len": training.seq_len,
        "global_batch": training.global_batch,
        "peak_tflops": hardware.device.required_tflops(first.base_precision),
        "usable_bytes": usable,
        "recipe": vars(recipe(model, training, first.parallel)) if fits else None,
        "method": training.method,
        "software": training.software,
        "trained_parameters": first.trained_parameters,
        "devices": first.parallel.devices,
        "tokens": None,
        "keeps_limits": None,
    }
    return PlanTable([_training_row(step, usable) for step in steps], scalars)


def _training_row(step: StepEstimate, usable: int | None) -> dict[str, Any]:
    nested = ("parallelism", "memory", "first_stage", "last_stage")
    own = {name: value for name, value in vars(step).items() if name not in nested}
    over = None if usable is None else max(step.peak_bytes - usable, 0)
    return vars(step.parallelism) | own | vars(step.memory) | {"over_bytes": over}


def serving_table(
    hardware: Hardware, model: ModelSpec, serving: Serving, splits: Sequence[Any]
) -> PlanTable:
    """Each of `splits` is a `ServingEstimate`."""
    usable = usable_bytes(hardware.device)
    rows = [
        vars(row) | {"over_bytes": usable and max(row.peak_bytes - usable, 0)} for row in splits
    ]
    settings = {name: value for name, value in vars(serving).items() if name != "concurrency"}
    return PlanTable(rows, {**_subject(hardware, model), **settings, "usable_bytes": usable})


def _subject(hardware: Hardware, model: ModelSpec) -> dict[str, Any]:
    sizes = {"parameters": model.parameters, "active_parameters": model.active_parameters}
    return {"cluster": str(hardware), **sizes}
