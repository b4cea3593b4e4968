"""The page that plans a transformer. It needs no run, and opens no file."""

import json
from typing import Annotated, get_args

from steplens.api.declaration import About, Answer
from steplens.cluster import Hardware, Transformer
from steplens.cluster.commands import planned
from steplens.core.errors import SteplensError
from steplens.core.training import Precision, Recompute, SoftwareName
from steplens.devices.hardware import named
from steplens.views import figures
from steplens.views.plan import PARTS, ROLES, layout_name
from steplens.web.library import Library
from steplens.web.pages import blocks, forms
from steplens.web.pages.blocks import Block
from steplens.web.pages.forms import AS_THE_FLAG, Number, Whole

_IN_FIGURES = 8
_EXAMPLE = """{"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336,
 "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
 "vocab_size": 128256}"""


def plan(
    library: Library,
    config: Annotated[str, About("The text of a Hugging Face config.json.")] = _EXAMPLE,
    on: Annotated[str, About("A name such as 64xh100.")] = "64xh100",
    seq_len: Whole = None,
    global_batch: Whole = None,
    precision: Annotated[Precision, AS_THE_FLAG] = "bf16",
    software: Annotated[SoftwareName, AS_THE_FLAG] = "megatron",
    per_node: Whole = None,
    link_gb_s: Number = None,
    network_gb_s: Number = None,
    price_per_hour: Number = None,
    dp: Whole = None,
    tp: Whole = None,
    pp: Whole = None,
    cp: Whole = None,
    ep: Whole = None,
    zero: Whole = None,
    micro_batch: Whole = None,
    recompute: Annotated[Recompute | None, AS_THE_FLAG] = None,
) -> list[Block]:
    """The fastest layouts of a transformer on a cluster."""
    pins = {
        "dp": dp,
        "tp": tp,
        "pp": pp,
        "cp": cp,
        "ep": ep,
        "zero": zero,
        "micro_batch": micro_batch,
    }
    fields = [
        forms.field("The model's config.json", "config", config, rows=3),
        forms.field("Cluster", "on", on, suggestions=forms.device_names("64x")),
        forms.field("Sequence length", "seq_len", seq_len, "4096"),
        forms.field("Global batch", "global_batch", global_batch, "4M tokens"),
        forms.field("Precision", "precision", precision, options=get_args(Precision)),
        forms.field("Software", "software", software, options=get_args(SoftwareName)),
        *forms.link_fields(per_node, link_gb_s, network_gb_s),
        forms.field("Price an hour", "price_per_hour", price_per_hour, "of a device"),
        *(forms.field(name.replace("_", "-"), name, pin, "any") for name, pin in pins.items()),
        forms.field("recompute", "recompute", recompute, "any", options=("", *get_args(Recompute))),
    ]
    form = forms.form("A model and a cluster", fields, "Plan")
    try:
        hardware = Hardware.of(
            named(on),
            per_node=per_node,
            link_gb_s=link_gb_s,
            network_gb_s=network_gb_s,
            price_per_hour=price_per_hour,
        )
        batch = seq_len, global_batch, precision, software
        answer = planned(hardware, _model(config), *batch, pins | {"recompute": recompute})
    except SteplensError as error:
        return [form, forms.refusal(error)]
    return [form, *_layouts(answer), *blocks.notes(answer.notes)]


def _layouts(answer: Answer) -> list[Block]:
    (first, *lines), table, recipe = forms.around_table(answer)
    best, colours = table.rows[:_IN_FIGURES], figures.PHASE_COLOURS[1:]
    names = [f"{at}. {layout_name(row)}" for at, row in enumerate(best, 1)]
    times = {name: [row[field] for row in best] for field, name in PARTS.items()}
    sizes = {role: [row[f"{role}_bytes"] for row in best] for role in ROLES}
    return [
        blocks.headline(first, lines, "bad" if best[0]["fits"] is False else ""),
        *(
            blocks.figure(title, figures.stacked_bars(names, series, colours, unit, unit))
            | {"half": True}
            for title, series, unit in (("Time", times, "s"), ("Memory", sizes, "GB"))
        ),
        blocks.table("Layouts, best first", table.columns, table.rows)
        | {"total": table.total_rows},
        blocks.listing("How to run the first", recipe) | {"type": "code"},
    ]


def _model(config: str) -> Transformer:
    try:
        table = json.loads(config)
    except (ValueError, RecursionError) as error:
        raise SteplensError(f"the config is not JSON: {error}; paste a config.json") from None
    if not isinstance(table, dict):
        raise SteplensError("the config is not a JSON object; paste a config.json")
    return Transformer.from_config(table)
