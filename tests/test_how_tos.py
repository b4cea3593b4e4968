"""Follows each page of docs/how-to, and checks that the answers name what was planted."""

import json
import os
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import steplens
from steplens.cli.main import main
from tests import machine
from tests.checkpoint.samples import write_dcp
from tests.checkpoint.test_conventions import RECORDS, in_memory, write_model
from tests.formats import entry, snapshot
from tests.servers import free_port
from tests.traces import DEMO

ROOT = Path(__file__).resolve().parents[1]
PAGES = ROOT / "docs" / "how-to"
GB = 10**9

pytestmark = pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")
trains = pytest.mark.skipif(
    not (find_spec("torch") and find_spec("transformers")), reason="needs torch and transformers"
)

# Importing is most of a rank's time, so torchrun does it once and forks the ranks.
FORKING = {"PET_RUN_PATH": "1", "PET_START_METHOD": "fork"}
IMPORTING_FIRST = """
import gc, sys
if sys.orig_argv[1].endswith("torchrun"):
    gc.disable()
    sys.modules["scipy"] = None
    import torch.distributed.checkpoint.state_dict, torch.distributed.fsdp
    from transformers import AutoModelForCausalLM, GPT2LMHeadModel
    gc.freeze()
    gc.enable()
"""


class Followed:
    """A page, and what each of its commands printed."""

    def __init__(self, text, printed):
        self.text, self.printed = " ".join(text.split()), printed

    def output(self, words):
        return next(out for line, out in self.printed.items() if words in line)

    def shows(self, words, pattern):
        """Whether the page and the command with these words both have it."""
        return re.search(pattern, self.text) and re.search(pattern, self.output(words))


@pytest.fixture
def follow(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(IMPORTING_FIRST)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    offline = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    for name, value in (FORKING | offline | {"OMP_NUM_THREADS": "1", "COLUMNS": "200"}).items():
        monkeypatch.setenv(name, value)

    def run(line):
        monkeypatch.setenv("PET_MASTER_PORT", str(free_port()))
        words = shlex.split(line)
        code = main(words[1:]) if words[0] == "steplens" else subprocess.call(words, timeout=240)
        out, err = capfd.readouterr()
        assert code == 0 and out, (line, err)
        return " ".join((out + err).split())

    def followed(name, replacing=("", "")):
        text = (PAGES / f"{name}.md").read_text("utf-8").replace(*replacing)
        lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines()
        return Followed(text, {line: run(line) for line in lines})

    return followed


@trains
@pytest.mark.slow
def test_slower_step(follow):
    page = follow("slower-step")
    assert page.shows("compare", "under aten::quantile")
    assert page.shows("compare", "new: Attention is not fused")
    assert "128×128 scores" in page.output("diagnose")
    rows = steplens.compare("before", "after").rows
    assert "attention" in rows["name"] and "aten::_softmax" not in rows["name"]


@trains
@pytest.mark.slow
def test_slow_rank_and_resume_on_fewer(follow):
    """One job of four ranks serves both pages. It saves after its last recorded step."""
    slow = follow("slow-rank", replacing=("--slow-rank 2", "--slow-rank 2 --save ckpt"))
    check_slow_rank(slow)
    saving = "torchrun --master-addr 127.0.0.1 --nproc-per-node 4 examples/train.py --save ckpt\n"
    check_resuming(follow("resume-on-fewer", replacing=(saving, "")), slow.output("--save"))


def check_slow_rank(page):
    assert page.shows("ranks", r"Rank 2 is last into .* It waits \S+ ms longer for input")
    assert "The step waits for the data loader, on rank 2" in page.output("diagnose")
    assert re.search(r"If input were free: .* \(-\d", page.output("--what-if"))


def check_resuming(page, saving_jobs_output):
    assert page.shows("--dry-run", r"wte.weight \[250, 64\] float32 4×1 → 3×1")
    assert page.shows("--dry-run", "state of single ranks .*: rng")
    assert page.shows("diff", r"Same: \d+ entries, bit for bit")
    whole, resumed = (
        [float(loss) for loss in re.search(rf"step {first}:([ .\d]+)", output)[1].split()]
        for first, output in ((0, saving_jobs_output), (9, page.output("--resume")))
    )
    assert len(resumed) == 3 and resumed == pytest.approx(whole[9:], abs=2e-4)


@trains
@pytest.mark.slow
def test_out_of_memory(follow):
    stack = [("model.py", 7, "forward")]
    history = [entry("alloc", 1, 70 * GB, stack), entry("oom", size=2 * GB, stack=stack)]
    Path("snapshot.pickle").write_bytes(snapshot(history, [(1, 70 * GB, stack)], [GB]))
    kept_kb = 6 * 128 * 250 * 4 // 1000
    # If Gloo's thread frees a buffer and its address is not used again, the trace cannot tell.
    for _ in range(3):
        page = follow("out-of-memory")
        if f"{kept_kb} kB" in page.output("diagnose leak"):
            break
    source = (ROOT / "examples" / "train.py").read_text("utf-8")
    line = source[: source.index("def keep_predictions")].count("\n") + 1
    assert page.shows("diagnose leak", f"Memory grows by {kept_kb} kB every step")
    assert page.shows("diagnose leak", rf"softmax in examples/train.py\({line}\): keep_predictions")
    assert "keep_predictions" in page.output("memory leak")
    assert re.search("2.00 GB asked for.*largest free block 1.00 GB", page.output("memory snap"))
    assert page.shows("diagnose snap", "The device was truly full")


def test_other_gpus(follow):
    def step(rank):
        rank.op(1500, args=machine.shapes([8192, 8192], [8192, 8192]))
        rank.op(1000, "aten::mul", machine.ELEMENTWISE, machine.shapes([2**29], [2**29]))
        rank.sync()

    Path("traces").mkdir()
    trace = machine.repeated(step).text().replace(machine.A100["name"], "NVIDIA H100 80GB HBM3")
    Path("traces/rank0.json").write_text(trace)
    llama = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336}
    llama |= {"vocab_size": 128256, "num_hidden_layers": 32, "num_attention_heads": 32}
    Path("config.json").write_text(json.dumps(llama | {"num_key_value_heads": 8}))
    page = follow("other-gpus")
    assert page.shows("predict", r"on H100-SXM becomes about \S+ ms on H200-SXM")
    # The data sheets have the same arithmetic, and 3.35 against 4.8 TB/s.
    price = float(re.search(r"Worth it below (\S+)×", page.output("predict"))[1])
    assert price == pytest.approx(2500 / (1500 + 1000 * 3.35 / 4.8), abs=0.05)
    assert "estimate for H200-SXM" in page.output("diagnose")
    for cluster in ("8xh100", "8xh200"):
        assert "8.03B parameters" in page.output(cluster) and page.shows(cluster, "Cost/Gtok")


def test_a_recording_on_cpus_gives_no_prediction(cli):
    assert cli("predict", DEMO, "--on", "h200", "--json").json["step_ns"] is None


@trains
def test_serve_a_checkpoint(follow):
    base = write_model(Path("base"), RECORDS["megatron llama"])
    trained = {name: array * 1.01 for name, array in in_memory(base, "torchtitan", base).items()}
    optimizer = {f"state.{name}.exp_avg": array for name, array in trained.items()}
    loader = {"dp_rank_0": b"0", "dp_rank_1": b"1"}
    write_dcp(Path("step-9000"), {**trained, "optimizer": optimizer, "dataloader": loader}, ranks=2)
    page = follow("serve-a-checkpoint")
    assert "as torchtitan stores it" in page.output("--dry-run")
    assert "Same: 21 entries, within the tolerance" in page.output("diff")
    text = (PAGES / "serve-a-checkpoint.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names := {})
    assert str(names["model"].dtype) == "torch.bfloat16"


def test_every_page_is_followed():
    for page in PAGES.glob("*.md"):
        assert f'follow("{page.stem}"' in Path(__file__).read_text("utf-8")
