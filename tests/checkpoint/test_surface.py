"""Scripts depend on these names. They may be added to, and never changed."""

import dataclasses
import inspect
import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

from steplens import SteplensError, checkpoint
from steplens.cli.parser import TOOLS
from steplens.core.progress import Progress
from tests.checkpoint import samples

PAGE = (samples.ROOT / "docs" / "checkpoints.md").read_text("utf-8")
OTHER_PAGES = ("tensor-maps", "model-conversion", "adapters", "quantized-weights", "weight-sync")

FUNCTIONS = {
    "open": "path * storage_options follow_links checksums",
    "restore": "prefix tensor_names shape_and_slices input_shapes input_layouts dtypes "
    "* framework rank tensor_map",
    "load": "path state * strict rank_state group tensor_map",
    "save": "path state * overwrite group storage_options",
    "convert": "source destination format * ranks mesh layouts select drop rename cast rank_state "
    "max_file_size max_memory dry_run overwrite sync storage_options scheduler tensor_map "
    "merge_adapter quantize unquantized to config variant vocab weights_only",
    "verify": "path * select allow_nonfinite max_memory",
    "diff": "first second * select drop rename atol rtol max_memory tensor_map",
}
CLASSES = {
    "Checkpoint": "bytes_read entries format notes ranks read reads",
    "Entry": "name shape dtype layout pieces bytes kind per_rank",
    "Conversion": "destination format ranks files largest_file_bytes max_memory_bytes bytes_read "
    "reads bytes_written bytes_checked bytes_resumed dry_run rows notes",
    "TensorMap": "read for_model inverse plan",
    "Verification": "problems entries bytes_read checksums notes unchecked ok",
    "WeightReceiver": "available receive",
    "WeightSender": "address bytes_sent close publish wait",
    "WeightUpdate": "version bytes state",
    "Diff": "differences compared notes same unchecked",
}
FLAGS = {
    "list": "select follow-links",
    "convert": "format ranks mesh layout select drop rename cast rank-state max-file-size "
    "max-memory dry-run overwrite no-sync no-checksums follow-links scheduler map inverse "
    "merge-adapter quantize unquantized to config variant vocab weights-only",
    "verify": "select allow-nonfinite max-memory follow-links",
    "diff": "select drop rename atol rtol max-memory follow-links map inverse to config variant",
}
FIELDS = {
    "list": ("format ranks bytes", CLASSES["Entry"]),
    "convert": (
        CLASSES["Conversion"],
        "name source shape dtype layout source_dtype source_layout bytes change sources",
    ),
    "verify": ("ok entries bytes_read checksums unchecked", "name kind message count"),
    "diff": ("same compared", "name kind message count max_abs"),
}


def test_python_names():
    assert set(checkpoint.__all__) == {*FUNCTIONS, *CLASSES, "CheckpointError", "DamageError"}
    assert checkpoint.DamageError.__mro__[1:3] == (checkpoint.CheckpointError, SteplensError)
    for name, expected in FUNCTIONS.items():
        parameters = inspect.signature(getattr(checkpoint, name)).parameters.values()
        positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        assert [
            *positional,
            "*",
            *[p.name for p in parameters][len(positional) :],
        ] == expected.split()
    for name, expected in CLASSES.items():
        kind = getattr(checkpoint, name)
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        members = {field.name for field in fields} | {n for n in vars(kind) if n[0] != "_"}
        assert members == set(expected.split())


@pytest.mark.parametrize("command", FLAGS)
def test_flags_and_fields(command, cli, capsys, tmp_path, model):
    with pytest.raises(SystemExit):
        cli("checkpoint", command, "--help")
    found = set(re.findall(r"^  --([\w-]+)", capsys.readouterr().out, re.MULTILINE))
    assert found == {*FLAGS[command].split(), "top", "json", "csv"}

    nan = samples.write_safetensors(tmp_path / "nan", {"w": np.full(1, np.nan, np.float32)})
    more = {"convert": [tmp_path / "out", "--format=dcp"], "diff": [model]}.get(command, [])
    answer = json.loads(cli("checkpoint", command, nan, *more, "--json").out)
    assert set(answer) == {"version", "rows", "notes", *FIELDS[command][0].split()}
    assert list(answer["rows"][0]) == FIELDS[command][1].split()


def test_commands_and_functions_have_the_same_defaults():
    for command in ("convert", "verify", "diff"):
        own = inspect.signature(getattr(checkpoint, command)).parameters
        for flag in TOOLS[f"checkpoint {command}"].parameters:
            assert flag.name not in own or flag.default == own[flag.name].default


def test_each_progress_bar_runs_to_its_end(sharded, tmp_path):
    left = {}

    class Watcher(Progress):
        def begin(self, activity, total):
            self.activity, left[activity] = activity, total
            assert total

        def advance(self, units):
            left[self.activity] -= units

    TOOLS["checkpoint convert"].function(Watcher(), sharded, tmp_path / "out", "dcp")
    TOOLS["checkpoint verify"].function(Watcher(), sharded)
    TOOLS["checkpoint diff"].function(Watcher(), sharded, tmp_path / "out")
    assert left == dict.fromkeys(["Converting", "Checking", "Verifying", "Comparing"], 0)


def test_the_list(cli, sharded):
    assert cli("checkpoint", "list", sharded, "--select", "*.weight", "--top", 2).out == (
        "dcp, 4 ranks: 3 tensors, 694 B\n"
        "\n"
        "name              shape     dtype  layout   size\n"
        "embed.weight    [10, 6]   float32     4×1  240 B\n"
        "block.0.weight   [5, 7]  bfloat16     3×1   70 B\n"
        "and 1 more; --top 0 shows all\n"
    )


def test_converting_imports_no_framework(sharded, tmp_path):
    code = (
        "import sys; from steplens.cli.main import main; assert not main(sys.argv[1:]);"
        "heavy = 'torch jax tensorflow tensorstore safetensors ml_dtypes fsspec polars'.split();"
        "sys.exit(' '.join(set(heavy) & set(sys.modules)) or 0)"
    )
    arguments = ["checkpoint", "convert", sharded, tmp_path / "out", "--format=orbax"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)


def test_everything_is_documented():
    words = {f"--{flag}" for flags in FLAGS.values() for flag in flags.split()}
    words |= {*checkpoint.__all__, *" ".join([*FUNCTIONS.values(), *CLASSES.values()]).split()}
    words |= {f"`{word}`" for _, fields in FIELDS.values() for word in fields.split()}
    others = (samples.ROOT / "docs" / f"{name}.md" for name in OTHER_PAGES)
    text = PAGE + "".join(page.read_text("utf-8") for page in others)
    spelled = text + text.replace("-", "_")
    assert [word for word in words if word not in spelled] == []


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    def random(*shape):
        return np.random.default_rng(0).random(shape, np.float32)

    model = {"embed.weight": random(64, 32), "block.out.weight": random(32, 32)}
    state = {"model": model, "optimizer": {"m": random(64, 32)}, "step": 3}
    samples.write_dcp(tmp_path / "ckpt", state, ranks=4)
    monkeypatch.chdir(tmp_path)


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_pages_commands(users_folder, cli):
    lines = "".join(blocks("sh")).splitlines()
    assert len(lines) == 7
    for line in lines:
        outcome = cli(*shlex.split(line, comments=True)[1:])
        assert outcome.code == 0 and outcome.out, (line, outcome)


@pytest.mark.parametrize("code", blocks("python"), ids=["open", "restore", "save and load"])
def test_the_pages_python(users_folder, code):
    if "torch" in code:
        pytest.importorskip("torch")
    exec(code, {})
