"""Real jobs under `steplens record`. None of the scripts knows about it."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

import steplens
from steplens.record import Recorder
from steplens.record.torch_profiler import install_hooks
from tests import gloo
from tests.servers import free_port
from tests.traces import kinds_of

pytestmark = pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
needs_jax = pytest.mark.skipif(not find_spec("jax"), reason="needs jax")

# Step n multiplies n + 1 rows, so a trace shows which steps it has.
TRAINING = """
import gc, os, torch
torch.set_num_threads(1)
model = torch.nn.Linear(8, 4)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizers = [torch.optim.SGD([p], lr=0.1) for p in model.parameters()]
for step in range(STEPS):
    for microbatch in range(2):
        model(torch.randn(step + 1, 8)).sum().backward()
    gc.collect(0)
    for optimizer in optimizers:
        optimizer.step()
print("trained")
"""
JAX = """
import functools, jax, jax.numpy as jnp
batch = jax.jit(lambda key: (jax.random.split(key)[0], jax.random.normal(key, (64, 32))))
loss = jax.jit(lambda w, x: jnp.tanh(x @ w).sum())
@functools.partial(jax.jit, donate_argnums=0)
def update(w, x):
    return w - 0.01 * jax.grad(loss)(w, x)
key, w = jax.random.PRNGKey(0), jnp.ones((32, 32))
assert update.lower(w, w).as_text()
for step in range(12):
    with MARKER:
        key, x = batch(key)
        w = update(w, x)
print("trained")
"""


@pytest.fixture
def record(tmp_path):
    def run(script, *options, launcher=(), env=None, **how):
        (tmp_path / "job.py").write_text(script)
        job = [sys.executable, *launcher, "job.py"]
        return subprocess.run(
            [sys.executable, "-m", "steplens", "record", "-o", "out", *options, "--", *job],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | (env or {}),
            timeout=240,
            **how,
        )

    return run


def rows_multiplied(run, step):
    rows = run.ops(by="shape", steps=step, rank=run.steps()["rank"][0]).filter(name="aten::linear")
    return [(json.loads(shapes)[0][0], calls) for shapes, calls in rows["shapes", "calls"].rows()]


@needs_torch
def test_a_single_process(record, tmp_path):
    secret = {"HF_TOKEN": "hunter2", "NCCL_ALGO": "Ring"}
    done = record(TRAINING.replace("STEPS", "20"), "--stacks", "--memory", env=secret)
    assert done.returncode == 0 and done.stdout.startswith("trained\nTypical step"), done.stderr
    assert "Profiler overhead" in done.stdout and "Writing took" in done.stdout
    run = steplens.open(tmp_path / "out")
    assert run.steps().drop_nulls("step")["step", "complete", "inferred"].rows() == [
        (n, True, False) for n in range(4, 9)
    ]
    assert [rows_multiplied(run, step) for step in (4, 8)] == [[(5, 2)], [(9, 2)]]
    assert len(run.modules()) and len(run.memory()) and "Python GC" in run.ops()["name"]
    facts = json.loads(run.table("captures")["metadata"][0])
    assert facts["NCCL_ALGO"] == "Ring" and facts["torch_version"].startswith("2.")
    assert int(facts["unprofiled_step_ns"]) > 0 < int(facts["export_ns"])
    assert b"hunter2" not in (tmp_path / "out" / "rank0.recording.json").read_bytes()


@needs_torch
def test_four_ranks_under_torchrun(record, tmp_path):
    port = free_port()
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=4", "--master-addr=127.0.0.1"]
    script = TRAINING.replace("STEPS", "10") + gloo.EXIT
    done = record(
        script, "--steps", "3", "--rank", "0,2-3", launcher=[*torchrun, f"--master-port={port}"]
    )
    assert done.returncode == 0 and done.stdout.count("trained") == 4, done.stderr
    run = steplens.open(tmp_path / "out")
    assert run.steps()["rank", "step"].rows() == [(r, s) for r in (0, 2, 3) for s in (4, 5, 6)]
    assert rows_multiplied(run, 5) == [(6, 2)]
    assert run.comm()["operation", "calls", "ranks_seen"].rows() == [("all_reduce", 6, 3)]


@needs_torch
def test_nodes_under_slurm_share_a_folder(record, tmp_path):
    script = TRAINING.replace("STEPS", "7")
    node = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}
    assert record(script, "--steps", "2", env=node).stdout == "trained\n"
    (row,) = steplens.open(tmp_path / "out").table("captures").to_dicts()
    assert (row["rank"], row["world_size"]) == (1, 2)


@needs_torch
def test_a_job_that_ends_early_keeps_its_steps_and_an_earlier_recording_is_kept_apart(
    record, tmp_path
):
    record(TRAINING.replace("STEPS", "9"))
    done = record(TRAINING.replace("STEPS", "7") + "raise SystemExit(3)")
    assert done.returncode == 3
    run = steplens.open(tmp_path / "out")
    assert run.steps().filter("complete")["step"].to_list() == [4, 5, 6]
    assert "other_runs" in kinds_of(run.notes)
    assert len(steplens.open(next((tmp_path / "out").glob("earlier-*"))).steps()) == 5
    assert record("print('no steps')").stdout == "no steps\n"


@needs_torch
@pytest.mark.parametrize(
    "loop", ["torch.utils.data.DataLoader(torch.ones(12, 8))", "torch.ones(12, 8)"]
)
def test_inference_has_steps_too(record, tmp_path, loop):
    script = (
        "import torch\nnet = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))\n"
    )
    assert record(script + f"for x in {loop}: net(x)").returncode == 0
    run = steplens.open(tmp_path / "out")
    # On a busy machine, a wait between two steps can be long enough to be a pause.
    steps = [step for step in run.steps().to_dicts() if step["kind"] != "pause"]
    assert [step["complete"] for step in steps] == [True] * 5
    assert run.ops().filter(name="aten::linear")["calls"].to_list() == [10]


@needs_torch
def test_a_failure_to_record_does_not_break_the_job(record, tmp_path):
    (tmp_path / "out").write_text("a file where the folder should be")
    done = record(TRAINING.replace("STEPS", "12"))
    assert (done.returncode, done.stdout) == (0, "trained\n")
    assert "the job carries on" in done.stderr and "Traceback" not in done.stderr


@needs_torch
def test_the_jobs_own_profiler_comes_first(record):
    own = "with torch.profiler.profile() as mine:\n    model(torch.ones(8))\n"
    own += "print(len(mine.events()) > 0)"
    done = record(TRAINING.replace("STEPS", "6") + own)
    assert done.returncode == 0 and done.stdout.startswith("trained\nTrue\n"), done.stderr


@needs_jax
@pytest.mark.parametrize(
    "marker", ["open(__file__)", "jax.profiler.StepTraceAnnotation('train', step_num=step)"]
)
def test_jax(record, tmp_path, marker):
    done = record(JAX.replace("MARKER", marker), "--steps", "4")
    assert done.returncode == 0 and done.stdout.startswith("trained\nTypical step"), done.stderr
    run = steplens.open(tmp_path / "out")
    assert run.steps().drop_nulls("step")["step", "complete", "inferred"].rows() == [
        (n, True, False) for n in range(3, 7)
    ]
    calls = run.sql(
        "select distinct step from events where name = 'PjitFunction(update)' order by 1"
    )
    assert calls["step"].to_list() == [3, 4, 5, 6]


def test_input_output_status_and_sitecustomize_pass_through(record, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("THEIRS = 'kept'")
    script = "import sys, sitecustomize as s\nprint(input(), s.THEIRS, 'numpy' in sys.modules)\n"
    script += "sys.exit(7)"
    done = record(script, env={"PYTHONPATH": str(tmp_path / "site")}, input="hello")
    assert (done.returncode, done.stdout) == (7, "hello kept False\n")
    assert "nothing was recorded" in done.stderr


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGUSR1, 5)]
)
def test_signals_reach_the_job(tmp_path, number, status):
    script = "import signal, time; signal.signal(signal.SIGUSR1, lambda *_: exit(5)); "
    # A signal that comes just before a sleep is handled only after it.
    script += "print(flush=True); [time.sleep(0.1) for _ in range(600)]"
    command = [sys.executable, "-m", "steplens", "record", "--", sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(30) == status


@pytest.mark.parametrize("name", ["record", "monitor"])
@pytest.mark.parametrize("separator", [[], ["--"]])
def test_any_launchers_options_pass(name, separator, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    words = "-np 2 -host a -oversubscribe -o log --output=x --st --rank 1 --now -h --version -- -"
    job = ["sh", "-c", 'printf "%s" "$*" > words', "mpirun", *words.split()]
    assert cli(name, "-o", "out", *separator, *job).code == 0
    assert (tmp_path / "words").read_text() == words


def test_bad_usage_gets_one_line(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "give the job's command" in cli("record").refusal
    assert "no such file" in cli("record", "--", "./not-there").refusal
    assert "1 or more" in cli("record", "--steps", "0", "--", "true").refusal


@pytest.mark.parametrize("by_hand", [False, True])
def test_the_context_manager_with_torch(tmp_path, by_hand):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with steplens.record.Recorder(tmp_path, steps=2, warmup=2, framework="torch") as recorder:
        for step in range(9):
            model(torch.randn(step + 1, 8)).sum().backward()
            optimizer.step()
            if by_hand:
                recorder.step()
    run = steplens.open(tmp_path)
    assert [rows_multiplied(run, step) for step in run.steps()["step"]] == [[(4, 1)], [(5, 1)]]


@pytest.mark.parametrize("updates", [4, 20], ids=["while it records", "when it is done"])
def test_the_users_steps_replace_the_optimizers(tmp_path, updates):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with Recorder(tmp_path, steps=3, warmup=2, framework="torch") as recorder:
        for _ in range(8):
            for _ in range(updates):
                model(torch.ones(8)).sum().backward()
                optimizer.step()
            recorder.step()
    query = "select count(*) from events where name like 'Optimizer.step%' group by step"
    assert steplens.open(tmp_path).sql(query).rows() == [(updates,)] * 3
    assert not list(tmp_path.glob("earlier-*"))


def test_the_context_manager_with_jax(tmp_path):
    jax = pytest.importorskip("jax")
    double, x = jax.jit(lambda x: x @ x), jax.numpy.eye(8)
    with steplens.record.Recorder(tmp_path, steps=3, framework="jax") as recorder:
        for _ in range(8):
            x = double(x)
            recorder.step()
    assert steplens.open(tmp_path).steps()["step"].to_list() == [3, 4, 5]


@pytest.mark.gpu
def test_on_a_gpu_with_a_memory_snapshot(record, tmp_path):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")
    script = "import torch\ntorch.set_default_device('cuda')\n"
    script += "torch.cuda.memory._record_memory_history()\n" + TRAINING.replace("STEPS", "12")
    script += "torch.cuda.memory._dump_snapshot('memory.pickle')\n"
    script += "print(torch.cuda.max_memory_allocated())"
    peak = int(record(script).stdout.split()[1])
    steps = steplens.open(tmp_path / "out").steps()
    assert steps["step", "device"].rows() == [(n, "0") for n in range(4, 9)]
    assert steps["compute_ns"].min() > 0
    # The allocator's own count rounds each block up to 512 bytes.
    (found,) = steplens.open(tmp_path / "memory.pickle").memory()["peak_bytes"]
    assert found == pytest.approx(peak, abs=32 * 512)


GROUP_BY_GROUP = """
import torch
model = torch.nn.Linear(8, 4)
optimizer = torch.optim.SGD([{"params": [p]} for p in model.parameters()], lr=0.1)
groups = optimizer.param_groups
def train():
    model(torch.ones(8)).sum().backward()
    for group in groups:
        optimizer.param_groups = [group]
        optimizer.step()
"""


@needs_torch
def test_an_optimizer_that_steps_group_by_group_ends_one_step(tmp_path):
    exec(GROUP_BY_GROUP, job := {})
    with Recorder(tmp_path, steps=3, framework="torch"):
        for _ in range(12):
            job["train"]()
    calls = steplens.open(tmp_path).ops()["name", "calls"].rows()
    assert {("aten::linear", 3), ("Optimizer.step#SGD.step", 6)} <= set(calls)


@needs_torch
def test_an_update_in_a_cuda_graph_ends_a_step_at_each_replay(monkeypatch):
    exec(GROUP_BY_GROUP, job := {})
    cuda, is_capturing, ticks = job["torch"].cuda, [False], []

    class Graph:
        def capture_end(self):
            is_capturing[0] = False

        def replay(self):
            pass

    monkeypatch.setattr(cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(cuda, "is_current_stream_capturing", lambda: is_capturing[0])
    listener = SimpleNamespace(is_over=False, tick=lambda _, steps: ticks.append(steps))
    with ExitStack() as undo:
        install_hooks(listener, None, undo, is_early=False)
        for is_capturing[0] in (False, False, True):
            job["train"]()
        (step := Graph()).capture_end()
        (other := Graph()).capture_end()
        assert sum(ticks) == 2
        for _ in range(5):
            other.replay()
            step.replay()
    assert sum(ticks) == 7
