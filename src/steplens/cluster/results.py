"""The `plan` command's answers: its defaults are filled in, and a plan becomes a `Result`."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from steplens.cluster._planner.deployment import Serving
from steplens.cluster._planner.job import FINE_TUNING_SOFTWARE, Training
from steplens.cluster._planner.search import Plan, plan
from steplens.cluster._planner.serving import plan_serving
from steplens.cluster._planner.sizing import Goal, fewest_devices
from steplens.cluster._planner.tables import serving_table, training_table
from steplens.core.errors import SteplensError, check_counts
from steplens.core.notes import Note
from steplens.devices.hardware import Hardware
from steplens.models.spec import ModelSpec
from steplens.views.cluster import plan_blocks, serving_plan_blocks
from steplens.views.result import Result

_DEFAULT_SEQ_LEN = 4096
_DEFAULT_STEP_TOKENS = 2**22
_DEFAULT_FINE_TUNING_BATCH = 32

Options = Mapping[str, Any]


def _given(options: Options) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _assumed(name: str, value: object) -> Note:
    return Note("assumed", f"--{name.replace('_', '-')} {value} is assumed", level="info")


def _warnings_first(*notes: Note) -> tuple[Note, ...]:
    return tuple(sorted(notes, key=lambda note: note.level != "warning"))


def _training(
    hardware: Hardware, model: ModelSpec, settings: Options, pins: Options, grad_accum: int | None
) -> tuple[Training, list[Note]]:
    """Give the settings that are absent their defaults, and say which those are."""
    settings = dict(settings)
    for name in ("lora_rank", "lora_targets"):
        if name in settings and settings.get("method", "full") == "full":
            raise SteplensError(f"--{name.replace('_', '-')} needs --method lora or qlora")
    if "method" in settings:
        settings.setdefault("software", "transformers")
    fine_tunes = settings.get("software") in FINE_TUNING_SOFTWARE
    count = hardware.count or 1
    micro_batch = pins.get("micro_batch", 1)
    check_counts(micro_batch=micro_batch)
    if grad_accum is not None:
        check_counts(grad_accum=grad_accum)
        if "global_batch" in settings or not (fine_tunes or "dp" in pins):
            raise SteplensError(
                "--grad-accum sets the batch to dp × micro-batch × that; leave out --global-batch, "
                "and pass --method or --dp"
            )
        settings["global_batch"] = pins.get("dp", count) * micro_batch * grad_accum
    seq_len = min(model.max_seq_len or _DEFAULT_SEQ_LEN, _DEFAULT_SEQ_LEN)
    sequences = _DEFAULT_STEP_TOKENS / max(settings.get("seq_len", seq_len), 1)
    sequences = _DEFAULT_FINE_TUNING_BATCH if fine_tunes else sequences
    # A multiple of the devices, which every data-parallel size divides.
    unit = count * micro_batch
    defaults = {"seq_len": seq_len, "global_batch": unit * max(round(sequences / unit), 1)}
    notes = [_assumed(name, value) for name, value in defaults.items() if name not in settings]
    return Training(**(defaults | settings)), notes


def training_result(
    hardware: Hardware,
    model: ModelSpec,
    settings: Options,
    pins: Options,
    grad_accum: int | None = None,
    goal: Goal | None = None,
) -> Result:
    """Search the layouts that `pins` leave open. `settings` are fields of `Training`, or None."""
    pins = _given(pins)
    if grad_accum is not None:
        pins.setdefault("micro_batch", 1)

    def training_on(on: Hardware) -> tuple[Training, list[Note]]:
        return _training(on, model, _given(settings), pins, grad_accum)

    @cache
    def plan_on(on: Hardware, training: Training) -> Plan:
        return plan(on, model, training, **pins)

    keeps_limits = None
    if goal and (goal.days or goal.budget):
        hardware, keeps_limits = fewest_devices(
            hardware, model, goal, lambda on: training_on(on)[0], plan_on
        )
    training, notes = training_on(hardware)
    ranking = plan_on(hardware, training)
    rows, scalars = training_table(hardware, model, training, ranking.rows)
    if goal:
        for row, step in zip(rows, ranking.rows, strict=True):
            row |= goal.totals(step, training, hardware)
        notes += _goal_notes(goal, rows[0], keeps_limits)
        scalars |= {"tokens": goal.tokens, "keeps_limits": keeps_limits}
    blocks = partial(plan_blocks, rows, scalars)
    return Result.of_dicts(rows, blocks, _warnings_first(*notes, *ranking.notes), scalars=scalars)


def _goal_notes(goal: Goal, best: Options, keeps_limits: bool | None) -> list[Note]:
    steady = "the days count steps alone, without start-up, evaluation, checkpoints or failures"
    notes = [Note("steps_only", steady, level="info")]
    for flag, name, limit in (("--within", "days", goal.days), ("--budget", "cost", goal.budget)):
        if not limit or best["fits"] is False:
            continue
        if not keeps_limits and best[name] > limit:
            over = f"the nearest is {best[name] / limit:,.2f} times that"
            notes.append(
                Note("limit_missed", f"no count of devices keeps {flag} {limit:g}: {over}")
            )
        elif best[f"high_{name}"] > limit:
            reach = f"its range reaches {best[f'high_{name}']:,.1f}"
            notes.append(
                Note("limit_in_range", f"the estimate keeps {flag} {limit:g}, but {reach}")
            )
    return notes


def serving_result(
    hardware: Hardware, model: ModelSpec, settings: Options, pins: Options
) -> Result:
    """Rank the splits that `pins` leave open. `settings` are fields of `Serving`, or None."""
    settings = _given(settings)
    if not {"input_len", "output_len"} <= settings.keys():
        raise SteplensError(
            "--serve needs the tokens of a request; pass --input-len and --output-len"
        )
    serving = Serving(**settings)
    ranking = plan_serving(hardware, model, serving, **pins)
    rows, scalars = serving_table(hardware, model, serving, ranking.rows)
    blocks = partial(serving_plan_blocks, rows, scalars)
    return Result.of_dicts(rows, blocks, _warnings_first(*ranking.notes), scalars=scalars)
