"""Weights between jobs. Everything listens on this machine's loopback address."""

import gc
import os
import re
import signal
import socket
import stat
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import ml_dtypes
import numpy as np
import pytest

from steplens.checkpoint import CheckpointError, TensorMap, WeightReceiver, WeightSender
from steplens.checkpoint._leaves import JobGroup
from steplens.checkpoint._sync import wire
from steplens.checkpoint._sync.address import Address
from tests.checkpoint.samples import ROOT, assert_same, numbered, weights
from tests.versions import needs

SECRET = "0123456789abcdef"


@pytest.fixture
def sender(tmp_path):
    with WeightSender(tmp_path / "address") as opened:
        yield opened


def blank(state):
    return {name: np.zeros_like(array) for name, array in state.items()}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def launched(role, folder):
    command = [sys.executable, "-m", "tests.checkpoint.sync_jobs", role, folder]
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=ROOT, **options) as job:
        try:
            yield job
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)


@needs("torch", "2.7", "training with FSDP2 on a CPU")
def test_three_fsdp_ranks_to_two_tensor_parallel_ranks_that_are_killed_and_restarted(tmp_path):
    torch = pytest.importorskip("torch")

    with launched("doomed", tmp_path) as doomed, launched("trainer", tmp_path) as trainer:
        errors = doomed.communicate(timeout=300)[1]
        assert doomed.returncode and (tmp_path / "server1-rank0.pt").exists(), errors
        assert not (tmp_path / "server2-rank0.pt").exists() and trainer.poll() is None
        with launched("server", tmp_path) as server:
            for job in (server, trainer):
                errors = job.communicate(timeout=300)[1]
                assert job.returncode == 0, errors

    for version in (1, 2, 3):
        trained = [torch.load(tmp_path / f"trainer{version}-rank{r}.pt") for r in range(3)]
        served = [torch.load(tmp_path / f"server{version}-rank{r}.pt") for r in range(2)]
        expected = dict(trained[0]["weights"])
        pair = [expected.pop("gate.weight"), expected.pop("up.weight")]
        expected["gate_up.weight"] = torch.stack(pair, 1).flatten(0, 1)
        for rank in served:
            torch.testing.assert_close(dict(rank["weights"]), expected, rtol=0, atol=0)
            torch.testing.assert_close(rank["output"], trained[0]["output"])
            # Half of the three matrices, and all of the norm.
            assert rank["received"] == 4 * (3 * 14 * 10 // 2 + 2 * 10)
        if version != 2:
            assert sum(rank["sent"] for rank in trained) == 2 * served[0]["received"]
    first = torch.load(tmp_path / "trainer1-rank0.pt")["weights"]
    assert not torch.equal(first["down.weight"], expected["down.weight"])
    assert not (tmp_path / "address").exists()


def test_what_was_published_is_a_copy_and_comes_once(sender, tmp_path):
    state = weights() | {"rounds": 5, "odd": object()}
    receiver = WeightReceiver(tmp_path / "address")
    assert receiver.available() is None
    assert sender.publish(state) == 1 == receiver.available()
    state["embed.weight"][...] = -1
    update = receiver.receive(blank(weights()) | {"rounds": 0})
    assert (update.version, update.state["rounds"], receiver.available()) == (1, 5, None)
    for name, array in weights().items():
        assert_same(update.state[name], array)
    assert update.bytes == sender.bytes_sent == sum(a.nbytes for a in weights().values())
    sender.wait(timeout=0)
    with pytest.raises(CheckpointError, match="published nothing new"):
        receiver.receive(update.state, timeout=0)


def test_a_map_moves_each_byte_once_however_it_interleaves(sender, monkeypatch):
    monkeypatch.setattr(wire, "MAX_READ_BYTES", 100)
    fused = numbered(3, 8, 10)
    rules = [
        {"from": "fused", "to": ["gate", "up"], "axes": "e i (o (1 + 1)) -> e o i, e o i"},
        {"from": "embed", "to": "padded", "axes": "v h -> (v + pad) h", "sizes": {"pad": 3}},
    ]
    sender.publish({"fused": fused, "embed": numbered(5, 2)})
    state = blank({"gate": numbered(3, 5, 8), "up": numbered(3, 5, 8)})
    state["padded"] = np.ones((8, 2), np.float32)
    update = WeightReceiver(sender.address, TensorMap(rules)).receive(state)
    assert np.array_equal(state["gate"], fused[..., ::2].swapaxes(1, 2))
    assert np.array_equal(state["up"], fused[..., 1::2].swapaxes(1, 2))
    assert np.array_equal(state["padded"], np.pad(numbered(5, 2), [(0, 3), (0, 0)]))
    assert update.bytes == sender.bytes_sent == fused.nbytes + 40


def test_tied_weights_travel_once_and_matrices_in_the_dtype_given(sender):
    embedding = numbered(6, 4) / 7
    norm = numbered(4) / 7
    sender.publish({"embed": embedding, "head": embedding, "norm": norm}, dtype="bf16")
    tied = np.zeros((6, 4), ml_dtypes.bfloat16)
    state = {"embed": tied, "head": tied, "norm": np.zeros(4, np.float32)}
    assert WeightReceiver(sender.address).receive(state).bytes == 24 * 2 + 4 * 4
    assert_same(tied, embedding.astype(ml_dtypes.bfloat16))
    assert_same(state["norm"], norm)


def test_fp8_weights_bring_their_scales(sender):
    stored = numbered(2, 4).astype(ml_dtypes.float8_e4m3fn)
    sender.publish({"a.weight": stored, "a.weight_scale": np.array([[0.5], [4]], np.float32)})
    turned = TensorMap([{"from": "a.weight", "to": "b", "axes": "o i -> i o"}])
    state = WeightReceiver(sender.address, turned).receive({"b": numbered(4, 2)}).state
    assert state["b"].T.tolist() == [[0, 0.5, 1, 1.5], [16, 20, 24, 28]]


def test_jax_arrays_on_both_sides(sender):
    jnp = pytest.importorskip("jax.numpy")
    sender.publish({"w": jnp.arange(6.0).reshape(2, 3)})
    update = WeightReceiver(sender.address).receive({"w": jnp.zeros((2, 3))})
    assert update.state["w"].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_transfer_keeps_its_version_while_the_next_is_published(sender, monkeypatch):
    sender.publish({"a": numbered(4), "b": numbered(4)})
    old = weakref.ref(sender._server._current)
    receive = wire.Connection.receive_arrays

    def overtaken(connection, arrays):
        monkeypatch.undo()
        sender.publish({"a": numbered(4) + 9, "b": numbered(4) + 9})
        receive(connection, arrays)

    monkeypatch.setattr(wire.Connection, "receive_arrays", overtaken)
    receiver = WeightReceiver(sender.address)
    update = receiver.receive(blank({"a": numbered(4), "b": numbered(4)}))
    assert update.version == 1 and update.state["a"][0] == update.state["b"][0] == 0
    assert receiver.receive(update.state).version == 2 and update.state["b"][0] == 9
    with pytest.raises(CheckpointError, match="gone on to version 2"):
        receiver.receive(update.state, version=1)
    with pytest.raises(CheckpointError, match="still at version 2"):
        receiver.receive(update.state, version=3, timeout=0)
    gc.collect()
    assert old() is None


def test_a_receiver_outlives_its_sender(tmp_path, monkeypatch):
    first = WeightSender(tmp_path / "address")
    first.publish({"w": numbered(4)}, version=7)
    send = wire.Connection.send
    later = []

    def restart(connection, message):
        if isinstance(message, wire.Read) and not later:
            later.append(WeightSender(tmp_path / "address"))
            first.close()
            later[0].publish({"w": numbered(4) + 1}, version=7)
        send(connection, message)

    monkeypatch.setattr(wire.Connection, "send", restart)
    update = WeightReceiver(tmp_path / "address").receive({"w": numbered(4) * 0}, timeout=60)
    later[0].close()
    assert update.state["w"].tolist() == [1, 2, 3, 4]


def test_damage_on_the_way_is_not_taken_for_weights(sender, monkeypatch):
    sender.publish({"w": numbered(4)})
    monkeypatch.setattr(
        wire.Connection, "send_arrays", lambda self, _: self.socket.sendall(bytes(20))
    )
    receiver = WeightReceiver(sender.address)
    with pytest.raises(CheckpointError, match=r"damaged on their way.*parts of two versions"):
        receiver.receive({"w": numbered(4)}, timeout=0)
    assert receiver.version is None


def test_either_job_may_start_first_and_a_restart_counts_once():
    address = f"tcp://{SECRET}@127.0.0.1:{free_port()}"
    with ThreadPoolExecutor(1) as other_job:
        waiting = other_job.submit(WeightReceiver(address, name="a").receive, {"w": numbered(2)})
        with WeightSender(address) as sender:
            sender.publish({"w": numbered(2) + 5})
            sender.wait()
            assert waiting.result().state["w"].tolist() == [5, 6]
            WeightReceiver(address, name="a").receive({"w": numbered(2)})
            with pytest.raises(CheckpointError, match="1 of 2 receivers took version 1"):
                sender.wait(2, timeout=0)
            with pytest.raises(CheckpointError, match=r"cannot listen at 127\.0\.0\.1"):
                WeightSender(address)


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"w": numbered(3)}, r"'w' is float32\[2\] in version 1 at 127"),
        ({"w": numbered(2), "other": numbered(1)}, "has no 'other'"),
    ],
)
def test_a_state_that_does_not_fit_is_left_as_it_was(sender, state, words):
    sender.publish({"w": numbered(2) + 5})
    with pytest.raises(CheckpointError, match=words):
        WeightReceiver(sender.address).receive(state)
    assert state["w"][0] == 0 and sender.bytes_sent == 0


def test_a_tensor_that_the_map_does_not_place_is_named(sender):
    sender.publish({"w": numbered(2), "stray": numbered(1)})
    receiver = WeightReceiver(sender.address, TensorMap([{"from": "w", "to": "v"}]))
    with pytest.raises(CheckpointError, match="stray"):
        receiver.receive({"v": numbered(2)})
    assert sender.bytes_sent == 0


@pytest.fixture
def on_two_ranks(monkeypatch):
    """Runs a function on two threads, which are each other's job."""
    barrier = threading.Barrier(2, timeout=60)
    values = [None, None]
    own = threading.local()

    def gather(value):
        values[own.rank] = value
        barrier.wait()
        gathered = list(values)
        barrier.wait()
        return gathered

    def group(*_):
        is_rank = hasattr(own, "rank")
        return JobGroup(own.rank, 2, gather) if is_rank else JobGroup(0, 1, lambda value: [value])

    def run(function):
        def rank(number):
            own.rank = number
            try:
                return function(number)
            except CheckpointError as error:
                return str(error)

        with ThreadPoolExecutor(2) as ranks:
            return list(ranks.map(rank, range(2)))

    for end in ("sender", "receiver"):
        monkeypatch.setattr(f"steplens.checkpoint._sync.{end}.current_group", group)
    monkeypatch.setattr(socket, "gethostname", lambda: getattr(own, "machine", "a"))
    run.own = own
    return run


def test_replicas_share_the_sending_and_what_differs_is_refused(on_two_ranks, tmp_path):
    def train(rank):
        sender = WeightSender(tmp_path / "address", host="localhost")
        sender.publish({"a": numbered(4), "b": numbered(4) + 1})
        with pytest.raises(CheckpointError, match="'own' differs between the ranks"):
            sender.publish({"own": numbered(2) + rank})
        return sender

    first, second = on_two_ranks(train)
    with first, second:
        update = WeightReceiver(first.address).receive({"a": numbered(4), "b": numbered(4)})
        assert (update.version, update.state["b"][0]) == (1, 1)
        assert first.bytes_sent == second.bytes_sent == 16


def test_one_ranks_failure_is_raised_on_all(on_two_ranks, sender, tmp_path):
    sender.publish({"w": numbered(2)})
    said = on_two_ranks(
        lambda rank: WeightReceiver(sender.address).receive({"w": numbered(2 + rank)})
    )
    assert "rank 1 failed to receive: 'w' is" in said[0] and "float32[3] here" in said[1]

    def publish(rank):
        with WeightSender(tmp_path / "other") as own:
            own.publish({"w": numbered(2)}, version=rank)

    assert all("different versions" in text for text in on_two_ranks(publish))

    def on_two_machines(rank):
        on_two_ranks.own.machine = str(rank)
        WeightSender(tmp_path / "other")

    assert all("several machines" in text for text in on_two_ranks(on_two_machines))
    assert not (tmp_path / "other").exists()


def test_by_default_only_this_user_on_this_machine_can_connect(tmp_path):
    path = tmp_path / "address"
    path.write_text(f"tcp://{SECRET}@127.0.0.1:1\n")
    path.chmod(0o644)
    with WeightSender(path) as sender:
        address = Address.parse(path.read_text())
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert sender._server._listener.getsockname()[0] == address.host == "127.0.0.1"
        assert len(address.secret) >= 32
        assert address.secret not in f"{sender!r} {address!r} {WeightReceiver(sender.address)!r}"


def test_without_the_secret_nothing_is_told(sender):
    sender.publish({"w": numbered(2)})
    port = Address.parse(sender.address).port
    with pytest.raises(CheckpointError, match="has another secret") as refusal:
        WeightReceiver(f"tcp://{SECRET}@127.0.0.1:{port}").receive({"w": numbered(2)})
    assert SECRET not in str(refusal.value)
    with socket.create_connection(("127.0.0.1", port), 30) as link, link.makefile("rb") as said:
        link.sendall(bytes(64))
        assert len(said.read()) == len(wire._GREETING) + 64
    assert WeightReceiver(sender.address).receive({"w": numbered(2)}).version == 1


@pytest.mark.parametrize(
    "selection",
    [
        (0, 0, (3,), (0,), (0,), (1,)),
        (0, 0, (2,), (0,), (0,), (2,)),
        (0, 0, (1,), (2,), (0,), (1,)),
        (0, 0, (1,), (0,), (1,), (1,)),
        (0, 0, (2,), (1,), (0,), (-1,)),
        (0, 0, (1 << 40,), (0,), (0,), (0,)),
        (0, 1, (1,), (0,), (0,), (1,)),
    ],
)
def test_a_read_outside_a_shard_ends_the_connection(sender, selection):
    sender.publish({"w": numbered(2)})
    with closing(wire.Connection.to(Address.parse(sender.address))) as connection:
        connection.ask(wire.Hold(connection.ask(wire.Latest(None, False)).token))
        connection.send(wire.Read([wire.Selection(*selection)]))
        assert connection.socket.recv(1) == b"" and sender.bytes_sent == 0


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("tcp://127.0.0.1:5000", "no address"),
        ("localhost:5000", "no address"),
        (f"tcp://{SECRET}@127.0.0.1:99999", "no address"),
        ("tcp://short@127.0.0.1:5000", "could be guessed"),
        ("", "no address"),
        (None, "no address"),
    ],
)
def test_what_is_no_address(address, words):
    for end in (WeightSender, WeightReceiver):
        with pytest.raises(CheckpointError, match=words) as refusal:
            end(address)
        assert SECRET not in str(refusal.value)


def test_another_file_is_not_replaced_by_an_address(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(CheckpointError, match="holds no address"):
        WeightSender(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"


def test_the_example_in_the_docs(tmp_path):
    torch = pytest.importorskip("torch")
    page = (ROOT / "docs" / "weight-sync.md").read_text("utf-8")
    trainer, server = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:2]
    names = [{}, {}]
    path = repr(os.fspath(tmp_path / "weights.address"))
    with ThreadPoolExecutor(2) as jobs:
        codes = [code.replace('"weights.address"', path) for code in (trainer, server)]
        list(jobs.map(exec, codes, names))
    assert torch.equal(names[0]["model"].weight.bfloat16(), names[1]["model"].weight)
    assert names[1]["update"].version == 3
