"""Jobs that a profiler can crash, or that are odd in other ways. Each must run as without us."""

import gc
import io
import multiprocessing
import os
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib import import_module
from types import SimpleNamespace

import pytest

import steplens
from steplens.monitor import Monitor, _clock
from steplens.record import Recorder, jax_profiler, session, torch_profiler
from steplens.record.environment import log_once
from steplens.record.hooks import ImportHook
from tests.servers import eventually

pytestmark = pytest.mark.filterwarnings("ignore::steplens.SteplensWarning")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def train(torch):
    model = torch.nn.Linear(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def run(steps=1):
        for _ in range(steps):
            model(torch.ones(8)).sum().backward()
            optimizer.step()

    return run


def forward_calls(folder):
    return steplens.open(folder).ops().filter(name="aten::linear")["calls"].item()


def test_a_thread_that_ends_while_it_is_recorded_keeps_its_steps(tmp_path, train):
    with Recorder(tmp_path, framework="torch"):
        (thread := threading.Thread(target=train, args=[6])).start()
        thread.join()
    assert forward_calls(tmp_path) == 2


def test_steps_of_a_second_thread_do_not_touch_the_profiler(tmp_path, torch, train):
    with ThreadPoolExecutor(1) as other, Recorder(tmp_path, steps=3, framework="torch"):
        for _ in range(12):
            train()
            other.submit(train).result()
        assert not other.submit(torch.autograd._profiler_enabled).result()
    assert forward_calls(tmp_path) == 3 and not torch.autograd._profiler_enabled()


def test_closing_from_another_thread_leaves_the_stop_to_the_loop(tmp_path, torch, train, capsys):
    with ThreadPoolExecutor(1) as loop:
        with Recorder(tmp_path, framework="torch"):
            loop.submit(train, 6).result()
        loop.submit(train).result()
        assert not loop.submit(torch.autograd._profiler_enabled).result()
    assert "the job carries on" in capsys.readouterr().err


def test_an_optimizer_that_steps_inside_backward(tmp_path, torch):
    model = torch.nn.Linear(8, 4)
    optimizers = {each: torch.optim.SGD([each], lr=0.1) for each in model.parameters()}
    for each in optimizers:
        each.register_post_accumulate_grad_hook(lambda parameter: optimizers[parameter].step())
    backward = torch.autograd.backward
    with Recorder(tmp_path, steps=3, framework="torch"):
        for _ in range(12):
            model(torch.ones(8)).sum().backward()
    assert forward_calls(tmp_path) == 3 and torch.autograd.backward is backward


def test_no_profiler_starts_or_stops_while_a_cuda_graph_is_captured(tmp_path, torch, monkeypatch):
    with Recorder(tmp_path, steps=1, warmup=1, framework="torch") as recorder:
        for is_capturing, is_on in [(True, False), (False, False), (False, True), (True, True)]:
            monkeypatch.setattr(torch_profiler, "_is_capturing_graph", lambda _: is_capturing)  # noqa: B023
            recorder.step()
            assert torch.autograd._profiler_enabled() == is_on
        monkeypatch.undo()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_that_is_forked_during_a_recording_collects_nothing(tmp_path, torch, train):
    with Recorder(tmp_path, framework="torch"):
        train(5)
        if not (child := os.fork()):
            torch.ones(3).cumsum(0)
            names = [each.name() for each in torch.autograd._disable_profiler().events()]
            os._exit("aten::cumsum" in names or "aten::linear" not in names)
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_rank_that_ends_while_it_is_recorded_keeps_its_steps(tmp_path, train):
    def rank():
        Recorder(tmp_path, framework="torch").__enter__()
        train(6)

    (process := multiprocessing.get_context("fork").Process(target=rank)).start()
    process.join()
    assert forward_calls(tmp_path) == 2


def test_a_graph_that_is_traced_during_a_recording_has_nothing_of_ours(tmp_path, torch):
    make_fx = import_module("torch.fx.experimental.proxy_tensor").make_fx

    def add(x):
        gc.collect(0)
        recorder.step()
        return x + 1

    with Recorder(tmp_path, warmup=1, framework="torch") as recorder:
        for _ in range(3):
            recorder.step()
        graph = make_fx(add)(torch.ones(2)).graph
    assert [node.name for node in graph.nodes if node.op == "call_function"] == ["add"]


def test_torch_compile_has_no_warning_about_our_hooks(torch):
    with ExitStack() as undo:
        listener = SimpleNamespace(is_over=False, tick=lambda *_: None)
        torch_profiler.install_hooks(listener, None, undo, is_early=True)
        compiled = torch.compile(torch.nn.Identity(), backend="eager")
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*global hooks")
            compiled.forward = abs
            assert compiled(-1) == 1


def test_an_evaluation_ends_a_recording_before_it_fills_memory(tmp_path, torch, train, monkeypatch):
    with Recorder(tmp_path, framework="torch"):
        train(5)
        monkeypatch.setattr(session, "_MIN_TIMEOUT_SECONDS", 0.01)
        monkeypatch.setattr(session, "_TIMEOUT_IN_STEPS", 0)
        train()
        evaluate = torch.nn.Identity()
        eventually(lambda: evaluate(None) or not torch.autograd._profiler_enabled())
        assert forward_calls(tmp_path) == 2


def test_a_profiler_whose_buffers_overflow_ends_the_recording(
    tmp_path, torch, train, monkeypatch, capsys
):
    if not hasattr(torch.autograd, "_is_kineto_stopped"):
        pytest.skip("this PyTorch does not notice")
    with Recorder(tmp_path, framework="torch"):
        train(5)
        monkeypatch.setattr(torch.autograd, "_is_kineto_stopped", lambda: True)
        torch_profiler.TorchProfiler.running._profile.use_device = "cuda"
        train(10)
    assert forward_calls(tmp_path) == 2 and "recorded 2 steps" in capsys.readouterr().err


def test_a_rank_keeps_its_number_after_the_job_has_shut_down(tmp_path, torch, train, monkeypatch):
    with Recorder(tmp_path, framework="torch"), monkeypatch.context() as patch:
        patch.setattr(torch_profiler.TorchProfiler, "rank_and_world_size", lambda _: (3, 4))
        train(6)
    assert [path.name for path in tmp_path.glob("*.gz")] == ["rank3.pt.trace.json.gz"]


def test_a_closed_stderr_is_no_error(tmp_path, train, monkeypatch):
    (closed := io.StringIO()).close()
    monkeypatch.setattr(sys, "stderr", closed)
    with Recorder(tmp_path, steps=2, framework="torch"):
        train(9)
    monkeypatch.undo()
    assert forward_calls(tmp_path) == 2


def test_a_fault_in_the_monitor_ends_the_monitor_alone(tmp_path, monkeypatch, capsys):
    with Monitor(tmp_path, captures=0) as monitor:
        monitor.step()
        monkeypatch.setattr(_clock.StepClock, "end_step", lambda *_: 1 / 0)
        monitor.step()
        monitor.step()
    assert capsys.readouterr().err.count("could not go on monitoring") == 1


def test_too_old_a_pytorch_gets_one_line(tmp_path, torch, train, monkeypatch, capsys):
    log_once.cache_clear()
    monkeypatch.setattr(torch, "__version__", "2.1.2")
    with Recorder(tmp_path, framework="torch"), Monitor(tmp_path, framework="torch"):
        train(12)
    (line,) = capsys.readouterr().err.splitlines()
    assert "PyTorch 2.1.2" in line and "2.4 or later" in line and not list(tmp_path.iterdir())


def test_two_import_hooks_and_one_that_fails(tmp_path, monkeypatch):
    (tmp_path / "some_framework.py").write_text("LOADED = True")
    monkeypatch.syspath_prepend(tmp_path)
    calls = []
    hooks = [
        ImportHook({"some_framework": act}) for act in (lambda: calls.append(1), lambda: 1 / 0)
    ]
    monkeypatch.setattr(sys, "meta_path", hooks + sys.meta_path)
    assert import_module("some_framework").LOADED and calls == [1]


def test_a_watched_jax_function_is_still_a_jitted_one(monkeypatch):
    jax = pytest.importorskip("jax")

    def double(x):
        return 2 * x

    plain = jax.jit(double)
    for name in ("jit", "pmap"):
        monkeypatch.setattr(jax, name, getattr(jax, name))
    with ExitStack() as undo:
        listener = SimpleNamespace(is_over=False)
        jax_profiler.install_hooks(listener, jax_profiler.JaxProfiler(), undo, is_early=True)
        watched = jax.jit(double)
    assert type(watched) is not type(plain) and isinstance(watched, type(plain))
    assert watched.__wrapped__ is double and repr(watched) == repr(plain)
    assert import_module("jax.export").export(watched)(1.0).call(4.0) == 8


def test_a_jax_job_with_pytorchs_loader_counts_each_step_once(tmp_path, torch, monkeypatch):
    jax = pytest.importorskip("jax")
    recording = session.RecordingSession(session.RecordOptions(str(tmp_path), steps=3))
    jax.numpy.ones(1)
    with ExitStack() as undo:
        torch_profiler.install_hooks(recording, torch_profiler.TorchProfiler(), undo, True)
        jax_profiler.install_hooks(recording, jax_profiler.JaxProfiler(), undo, False)
        for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(12, 4))):
            with jax.profiler.StepTraceAnnotation("train", step_num=step):
                jax.numpy.sin(batch.numpy())
    recording.release()
    assert steplens.open(tmp_path).steps()["step"].drop_nulls().to_list() == [3, 4, 5]
