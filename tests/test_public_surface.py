"""Programs depend on everything listed here. Add to it freely; never change or remove."""

import argparse
import dataclasses
import inspect

import steplens
from steplens.cli.parser import build_parser
from tests.traces import allocation, training, write

NARROWING = ["rank", "steps"]
METHODS = {
    "summary": NARROWING,
    "steps": NARROWING,
    "ops": ["by", *NARROWING],
    "kernels": ["by", "copies", *NARROWING],
    "modules": ["by", *NARROWING],
    "roofline": ["by", "device", *NARROWING],
    "memory": NARROWING,
    "table": ["name", *NARROWING],
    "sql": ["query", *NARROWING],
    "export": ["output", "format", *NARROWING, "time", "overwrite"],
}
SHARED_FLAGS = "--help -h --rank --steps --json --csv --rules"
FLAGS = {
    "summary": "",
    "steps": "--top --phases",
    "ops": "--top --by",
    "kernels": "--top --by --copies",
    "modules": "--top --by",
    "roofline": "--top --device",
    "memory": "--top",
    "sql": "--top",
    "export": "--output -o --format --time --overwrite",
    "demo": "",
}
BREAKDOWN = (
    "compute_ns exposed_comm_ns exposed_copy_ns idle_ns overlapped_comm_ns input_wait_ns "
    "input_ns forward_ns backward_ns optimizer_ns other_ns"
)
TIMES = "calls host_ns self_host_ns device_ns self_device_ns"
FIELDS = {
    "summary": "rank device device_name captures events kernels steps complete_steps step_source "
    "step_ns min_step_ns max_step_ns device_busy_ns comm_ns exposed_comm_ns mean_step_ns "
    + " ".join(f"mean_{name}" for name in BREAKDOWN.split()),
    "steps": f"rank device capture step duration_ns host_ns {BREAKDOWN} "
    "complete inferred source name start_ns",
    "ops": f"name kind {TIMES}",
    "kernels": "name kind calls total_ns mean_ns min_ns max_ns tensor_cores occupancy op "
    "graph_calls",
    "modules": f"name {TIMES} backward_host_ns backward_device_ns",
    "roofline": "name kind shapes precision calls time_ns flops bytes tflops gb_s spec "
    "peak_tflops peak_gb_s bound efficiency",
    "memory": "rank device capture peak_bytes rise_bytes reserved_bytes growth_bytes peak_ns "
    "peak_step peak_phase live curve_bytes",
}
MORE_KEYS = {"summary": ["top"], "roofline": ["ranks"]}


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def flags_by_command():
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        name: {flag for action in parser._actions for flag in action.option_strings}
        for name, parser in commands.choices.items()
    }


def test_python_names():
    names = {"open", "Run", "Summary", "Note", "SteplensError", "SteplensWarning"}
    assert public(steplens) == set(steplens.__all__) == names
    assert all(getattr(steplens, name).__name__ == name for name in names)
    assert list(inspect.signature(steplens.open).parameters) == ["path", "rules"]
    assert public(steplens.Run) == {*METHODS, "notes"}
    for name, parameters in METHODS.items():
        assert list(inspect.signature(getattr(steplens.Run, name)).parameters)[1:] == parameters
    assert public(steplens.Summary) == {"ranks", "top", "notes"}
    assert [f.name for f in dataclasses.fields(steplens.Note)] == [
        "kind",
        "message",
        "count",
        "level",
    ]


def test_commands_and_flags():
    expected = {name: set(f"{SHARED_FLAGS} {own}".split()) for name, own in FLAGS.items()}
    assert flags_by_command() == expected


def test_json_fields(tmp_path, cli):
    training_file = write(tmp_path / "t.json", [*training(), allocation(23, 1, 8, 8)])
    for command, fields in FIELDS.items():
        answer = cli(command, training_file, "--json").json
        rows_key = "ranks" if command == "summary" else "rows"
        assert answer.keys() == {"version", rows_key, "notes", *MORE_KEYS.get(command, ())}
        assert list(answer[rows_key][0]) == fields.split()
    assert list(cli(training_file, "--json").json["top"][0]) == ["name", "per_step_ns"]
    note = cli("kernels", training_file, "--json").json["notes"][0]
    assert list(note) == ["kind", "message", "count", "level"]
