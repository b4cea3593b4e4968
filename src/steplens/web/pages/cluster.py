"""The pages that plan a model and predict a step."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, get_args

from steplens.api.operation import Option, declared_in
from steplens.cluster import ModelSpec
from steplens.core.errors import SteplensError
from steplens.core.notes import Note
from steplens.core.progress import Progress
from steplens.core.training import Precision, WeightPrecision
from steplens.devices.hardware import catalogue, catalogue_hardware
from steplens.ingest.library import Library
from steplens.views.blocks import Column, DataTable, Paragraph, Row, TitledList, Tone
from steplens.views.result import Result
from steplens.views.scaling import range_chart, scaling_chart, scaling_table
from steplens.web.pages import blocks
from steplens.web.pages.blocks import PageBlock, pick
from steplens.web.pages.forms import Field, Form
from steplens.web.pages.links import Link
from steplens.web.pages.sections import csv_of, own_notes, run_page
from steplens.web.results import ServedRun

_OPERATIONS = declared_in("steplens.cluster.commands")
_EXAMPLE_CONFIG = """{"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336,
 "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
 "vocab_size": 128256}"""
_GOALS = {"train": "Pre-training", "tune": "Fine-tuning", "serve": "Serving"}
_MAX_DOUBLINGS = 7
_DOUBTS_OF_A_CURVE = ("host_bound", "partly_modelled", "device_guessed")
_LINK_FIELDS = [
    Field("per_node", "Devices in a node", "the usual"),
    Field("link_gb_s", "Link, GB/s", "the usual"),
    Field("network_gb_s", "Network, GB/s", "the usual"),
]
_LIMIT_FIELDS = [
    Field("tokens", "Tokens to train on", "as in 15T"),
    Field("within", "Within days", "no limit"),
    Field("budget", "Budget", "no limit"),
]
_PIN_TITLES = {
    "dp": "Data parallel",
    "tp": "Tensor parallel",
    "pp": "Pipeline parallel",
    "cp": "Context parallel",
    "ep": "Expert parallel",
    "zero": "ZeRO stage",
    "micro_batch": "Micro-batch",
    "chunks": "Chunks a stage",
    "recompute": "Recompute",
    "schedule": "Schedule",
}


def _pins(*names: str) -> list[Field]:
    return [Field(name, _PIN_TITLES[name], "any") for name in names]


def plan_fields(goal: str) -> dict[str, list[Field]]:
    count = {"train": "64x", "tune": "", "serve": "8x"}[goal]
    names = [f"{count}{device.name}" for device in catalogue()]
    shared = {
        "": [Field("config", "The model's config.json", default=_EXAMPLE_CONFIG, rows=3)],
        "Cluster": [
            Field("on", "Cluster", default=f"{count or '1x'}h100", suggestions=names),
            *_LINK_FIELDS,
            Field("price_per_hour", "Price an hour", "of a device"),
        ],
    }
    if goal == "serve":
        requests = [
            Field("input_len", "Prompt tokens", default="1024"),
            Field("output_len", "Output tokens", default="256"),
            Field("concurrency", "Requests at once", "all that fit"),
            Field("precision", "Weights", "bf16", options=get_args(WeightPrecision)),
            Field("kv_precision", "KV cache", "16 bits"),
            Field("engine", "Engine", "vllm"),
        ]
        return shared | {"Requests": requests, "Layout": _pins("tp", "ep")}
    is_tuning = goal == "tune"
    batch = "about 32" if is_tuning else "for 4M tokens"
    step = [
        Field("seq_len", "Sequence length", "up to 4096"),
        Field("global_batch", "Sequences in a step", batch),
        Field("grad_accum", "Or micro-batches"),
        Field("precision", "Precision", "bf16", options=get_args(Precision)),
        Field("software", "Software", "transformers" if is_tuning else "megatron"),
        Field("optimizer", "Optimizer", "adamw"),
        Field(
            "offload", "Offload", "nothing", suggestions=("activations", "optimizer", "parameters")
        ),
        Field("chunked_loss", "Loss in chunks"),
    ]
    method = [
        Field("method", "Method", default="lora"),
        Field("lora_rank", "LoRA rank", "16"),
        Field("lora_targets", "LoRA targets", "all-linear"),
    ]
    pins = _pins("dp", "zero", "micro_batch", "recompute") if is_tuning else _pins(*_PIN_TITLES)
    shared |= {"Method": method} if is_tuning else {}
    return shared | {"Step": step, "Training": _LIMIT_FIELDS, "Layout": pins}


def plan(
    library: Library,
    goal: Annotated[Literal["train", "tune", "serve"], Option("What to plan.")] = "train",
    **typed: str,
) -> list[PageBlock]:
    """The best ways to train, fine-tune or serve a model. It needs no run, and opens no file."""
    form = Form(_OPERATIONS["plan"], plan_fields(goal), typed)
    arguments = dict(form.values)
    with form.blaming("on"):
        arguments["on"] = catalogue_hardware(_cluster_name(arguments.get("on", "")))
    with form.blaming("config"):
        arguments["config"] = _parse_config(arguments.get("config", ""))
    answer = []
    if not form.errors:
        with form.blaming():
            result = _OPERATIONS["plan"].run(Progress(), **arguments, serve=goal == "serve")
            answer = _plan_blocks(result)
    of_one_goal = sorted(
        PLAN_FIELDS - {"config", "on", "price_per_hour", *(f.name for f in _LINK_FIELDS)}
    )
    goals = blocks.choice("Plan", "goal", _GOALS, goal, of_one_goal)
    page = [goals, form.block("A model and a cluster", "Plan"), *answer]
    return blocks.framed(page, (), form.titles)


def _cluster_name(text: str) -> str:
    """The text, or `16xH200` for `16 H200s`. The box lists the names, so a refusal does not."""
    counted = re.sub(r"^([0-9]+)\s+(?![x×])", r"\1x", text)
    for name in (text, counted, counted.removesuffix("s")):
        try:
            catalogue_hardware(name)
        except SteplensError as error:
            cause = str(error).partition("; pass one of")[0]
        else:
            return name
    raise SteplensError(f"{cause}; choose one from the box's list, or give a count too, as 8xh100")


def _parse_config(text: str) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SteplensError(f"the config is not JSON: {error}; paste a config.json") from None
    if not isinstance(config, dict):
        raise SteplensError("the config is not a JSON object; paste a config.json")
    ModelSpec.from_config(config)
    return config


def _plan_blocks(result: Result) -> list[PageBlock]:
    described = blocks.blocks_of(result)
    tone: Tone = "bad" if next(iter(result.rows()))["fits"] is False else ""
    headline = blocks.headline(described, tone)
    headline["notes"] = blocks.note_items(result.notes)
    if (best := next(iter(result.rows())))["fits"] and "recompute" in best:
        settings = (
            f"a micro-batch of {best['micro_batch']} and recompute set to {best['recompute']}"
        )
        headline["lines"].insert(0, f"It fits, with {settings}.")
    page = [headline, *(blocks.figure(chart) | {"half": True} for chart in blocks.draw(described))]
    paragraphs = pick(described, Paragraph)
    start = next(
        (at for at, each in enumerate(paragraphs) if "bold" in each.style), len(paragraphs)
    )
    remarks = blocks.plain_lines(paragraphs[:start])
    page += [
        blocks.table("Best first", _numbered(table), None, remarks)
        for table in pick(described, DataTable)
    ]
    if recipe := blocks.plain_lines(paragraphs[start:]):
        page.append(blocks.listing(TitledList("How to run the first", recipe)) | {"type": "code"})
    return page


def _numbered(table: DataTable) -> DataTable:
    """The charts and the headline name a layout by its row."""
    rows = [{**row, "row": number} for number, row in enumerate(table.rows, 1)]
    return replace(table, columns=[Column("row", "row"), *table.columns], rows=rows)


def predict_fields() -> list[Field]:
    devices = [device.name for device in catalogue()]
    return [
        Field("on", "Run it on", "h200, or 64xh200", suggestions=devices),
        Field("source", "Recorded on", "as traced", suggestions=devices),
        *_LINK_FIELDS,
    ]


def _predict_form(typed: Mapping[str, str]) -> Form:
    form = Form(_OPERATIONS["predict"], {"": predict_fields()}, typed)
    for name in {"on", "source"} & form.values.keys():
        with form.blaming(name):
            form.values[name] = _cluster_name(form.values[name])
    return form


@run_page
def predict(run: ServedRun, /, **typed: str) -> list[PageBlock]:
    """What this run's step would take on other hardware."""
    form = _predict_form(typed)
    answer = []
    if "on" not in form.values:
        answer = [blocks.empty("Name a device", "A count before it resizes data parallelism.")]
    elif not form.errors:
        with form.blaming():
            answer = _prediction(run, form.values)
    return [form.block("Other hardware", "Predict"), *answer]


def _prediction(run: ServedRun, arguments: Mapping[str, Any]) -> list[PageBlock]:
    result = run.result("predict", **arguments)
    if result.scalars["step_ns"] is None:
        return [blocks.empty("Nothing to predict", result.notes[0].message)]
    described = blocks.blocks_of(result)
    (table,) = pick(described, DataTable)
    return [
        blocks.headline(described, "") | own_notes(run, result),
        blocks.figure(range_chart(result.scalars)),
        blocks.placeholder("Step time against the count of devices", "scaling"),
        *(blocks.figure(chart) | {"half": True} for chart in blocks.draw(described)),
        blocks.table("Device work in a mean step", table) | csv_of(run, "predict", **arguments),
    ]


def scaling(run: ServedRun, **typed: str) -> list[PageBlock]:
    """The prediction for the recorded count of devices, and for each doubling of it."""
    form = _predict_form(typed)
    if form.errors or "on" not in form.values:
        return []
    target = catalogue_hardware(form.values["on"])
    recorded = max(len(run.whole.ranks), *(part.info.world_size or 0 for part in run.whole.parts))
    counts = {recorded << doublings for doublings in range(_MAX_DOUBLINGS + 1)}
    rows = []
    refusal = ""
    doubts: dict[str, Note] = {}
    for count in sorted(counts | {target.count or recorded}):
        on = f"{count}x{target.device.name}"
        try:
            result = run.result("predict", **(form.values | {"on": on}))
        except SteplensError as error:
            refusal = str(error)
            continue
        if result.scalars["step_ns"] is not None:
            rows.append({**result.scalars, "devices": count, "on": on})
            doubts |= {n.kind: n for n in result.notes if n.kind in _DOUBTS_OF_A_CURVE}
    if len(rows) < 2:
        reason = refusal.partition(": ")[2] or refusal
        return [blocks.empty("There is no curve over the count of devices", reason)]

    def link(row: Row) -> Link:
        return {"on": row["on"]}

    lines = [f"Throughput and efficiency are against {rows[0]['devices']:,} of these devices."]
    table = blocks.table("By count", scaling_table(rows), link, lines)
    curve = blocks.figure(scaling_chart(rows), link) | {"notes": blocks.note_items(doubts.values())}
    return [each | {"half": True} for each in (curve, table)]


PLAN_FIELDS = {field.name for goal in _GOALS for own in plan_fields(goal).values() for field in own}
