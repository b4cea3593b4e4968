"""A stand-in for NCCL, over gloo, that fails wherever NCCL would fail, hang or corrupt data.

The rules are those of NCCL's user guide and of PyTorch's `ProcessGroupNCCL.cpp`:

- A batch of sends and receives ends before the next call starts, and nothing is buffered. A send or
  receive outside a batch is a batch of one.
- Tags are ignored. Messages between two ranks pair up in order, and must agree in count and type.
- All ranks of a group call its collectives in the same order, with the same count and type.
- Unless it is bound to a device, a group connects at its first use, which takes all its ranks.
- Tensors are contiguous, of a type that NCCL has, and on the rank's own device.
- Until `wait()`, what is received is garbage, and what is sent must not change.
- `wait(timeout)` blocks the host.

A deadlock is raised after `PATIENCE`. GPUs are CPUs with an index: `cpu:0` is the current device,
and `cpu:1` is the rank's own.
"""

import zlib
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

OWN_DEVICE = torch.device("cpu", 1)
PATIENCE = timedelta(seconds=60)
_DTYPES = "bool uint8 int8 int32 int64 float16 bfloat16 float32 float64"
_COLLECTIVES = {
    "all_gather_single": "all_gather",
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_single": "reduce_scatter",
    "reduce_scatter_tensor": "reduce_scatter",
    "all_to_all_single": "all_to_all",
    "all_reduce": "all_reduce",
}
_REDUCTIONS = {"SUM": torch.sum, "MAX": torch.amax, "MIN": torch.amin}
_HEADER_TAG, _DATA_TAG = 1, 2
_GLOO = {True: dist.ProcessGroup.send, False: dist.ProcessGroup.recv}


class NcclError(AssertionError):
    pass


class Devices(TorchFunctionMode):
    """Keeps the index of a CPU device with each storage, as CUDA does."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function == torch.Tensor.device.__get__ and type(args[0]) is torch.Tensor:
            return torch.device("cpu", index_of(args[0]))
        leaves = tree_leaves((args, kwargs))
        inputs = [leaf for leaf in leaves if type(leaf) is torch.Tensor]
        named = kwargs.get("device") or next((a for a in args if type(a) is torch.device), None)
        index = index_of(inputs[0]) if inputs else 0
        index = torch.device(named).index or 0 if named else index
        result = function(*args, **kwargs)
        if function is torch.Tensor.to and index != index_of(args[0]):
            result = result.clone()
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor:
                vars(tensor.untyped_storage()).setdefault("index", index)
        return result


def index_of(tensor):
    return vars(tensor.untyped_storage()).setdefault("index", 0)


class _Work:
    def __init__(self, nccl, sent, arrivals):
        self._nccl, self._arrivals = nccl, arrivals
        written = {tensor.data_ptr() for tensor, _ in arrivals}
        self._sent = [(t, _bytes(t).clone()) for t in sent if t.data_ptr() not in written]
        for tensor, _ in arrivals:
            _bytes(tensor).fill_(0xFF)
        nccl.unawaited.add(self)

    def wait(self, timeout=None):
        if timeout:
            raise NcclError("waiting with a timeout blocks the host")
        if not all(torch.equal(_bytes(tensor), before) for tensor, before in self._sent):
            raise NcclError("a tensor changed while it was being sent")
        for tensor, values in self._arrivals:
            tensor.copy_(values.view(tensor.shape))
        self._nccl.unawaited.remove(self)


def _bytes(tensor):
    return tensor.reshape(-1).view(torch.uint8)


class Nccl:
    def __init__(self, is_bound, device, patience):
        self.calls = Counter()
        self.unawaited = set()
        self._is_bound, self._index, self._patience = is_bound, device.index or 0, patience
        self._connected = set()
        self._collectives = Counter()

    def batch_isend_irecv(self, calls):
        self.calls["batch"] += 1
        self._connect(dist.group.WORLD)
        return [self._batch([(c.op is dist.isend, c.tensor, c.peer) for c in calls])]

    def alone(self, is_sent):
        return lambda _, tensors, peer, tag: self._batch([(is_sent, tensors[0], peer)])

    def collective(self, kind):
        def call(output, given=None, op=dist.ReduceOp.SUM, group=None, async_op=False):
            given, group = output if given is None else given, group or dist.group.WORLD
            self.calls[kind] += 1
            self._collectives[group] += 1
            self._check(output, given)
            self._connect(group)
            everyones = torch.stack(self._gather(group, f"{kind} {op}", given.reshape(-1)))
            if kind in ("all_to_all", "reduce_scatter"):
                everyones = everyones.view(group.size(), group.size(), -1)[:, group.rank()]
            if "reduce" in kind:
                everyones = _REDUCTIONS[op.name](everyones, 0)
            work = _Work(self, [given], [(output, everyones.contiguous())])
            return work if async_op else work.wait()

        return call

    def sequence_number(self):
        return self._collectives[dist.group.WORLD]

    def _connect(self, group):
        if not self._is_bound and group not in self._connected:
            self._gather(group, "connecting", torch.zeros(1))
            self._connected.add(group)

    def _check(self, *tensors):
        for tensor in tensors:
            if not tensor.is_contiguous():
                raise NcclError("tensors must be contiguous")
            if str(tensor.dtype).removeprefix("torch.") not in _DTYPES.split():
                raise NcclError(f"NCCL has no {tensor.dtype}")
            if index_of(tensor) != self._index:
                raise NcclError(f"a tensor is on device {index_of(tensor)}, not {self._index}")

    def _batch(self, calls):
        self._check(*(tensor for _, tensor, _ in calls))
        calls = [(is_sent, t if is_sent else t.clone(), peer, t) for is_sent, t, peer in calls]
        self._exchange("a batch", [call[:3] for call in calls])
        sent = [tensor for is_sent, *_, tensor in calls if is_sent]
        return _Work(self, sent, [(t, values) for is_sent, values, _, t in calls if not is_sent])

    def _gather(self, group, what, tensor):
        ranks = dist.get_process_group_ranks(group)
        everyones = {rank: tensor.clone() for rank in ranks}
        peers = [rank for rank in ranks if rank != dist.get_rank()]
        calls = [(s, tensor if s else everyones[peer], peer) for peer in peers for s in _GLOO]
        self._exchange(f"{what} on ranks {ranks}", calls)
        return list(everyones.values())

    def _exchange(self, what, calls):
        """First checks that each peer makes the matching call, then moves the data."""
        ours = [zlib.crc32(f"{what} {t.numel()} {t.dtype}".encode()) for _, t, _ in calls]
        headers = [
            (s, torch.tensor([n]), peer) for (s, _, peer), n in zip(calls, ours, strict=True)
        ]
        self._move(what, headers, _HEADER_TAG)
        if [header.item() for _, header, _ in headers] != ours:
            raise NcclError(f"{what} meets another call, count or type on a peer")
        self._move(what, [(s, _bytes(tensor), peer) for s, tensor, peer in calls], _DATA_TAG)

    def _move(self, what, calls, tag):
        try:
            for work in [_GLOO[s](dist.group.WORLD, [t], peer, tag) for s, t, peer in calls]:
                work.wait(self._patience)
        except RuntimeError as error:
            raise NcclError(f"deadlock in {what}") from error


@contextmanager
def as_nccl(is_bound=True, has_devices=False, patience=PATIENCE):
    """Makes the default group behave as NCCL's. Create any other groups first."""
    device = OWN_DEVICE if has_devices else torch.device("cpu", 0)
    nccl = Nccl(is_bound, device, patience)
    backend = type(dist.group.WORLD._get_backend(torch.device("cpu")))
    replacements = [
        *((dist, n, nccl.collective(kind)) for n, kind in _COLLECTIVES.items() if hasattr(dist, n)),
        (dist, "batch_isend_irecv", nccl.batch_isend_irecv),
        (dist, "get_backend_config", lambda *_: "cpu:nccl"),
        (dist.ProcessGroup, "send", nccl.alone(True)),
        (dist.ProcessGroup, "recv", nccl.alone(False)),
        (dist.ProcessGroup, "bound_device_id", device if is_bound else None),
        (backend, "_get_sequence_number_for_group", lambda _: nccl.sequence_number()),
    ]
    with ExitStack() as stack, Devices() if has_devices else nullcontext():
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        yield nccl
    if nccl.unawaited:
        raise NcclError("nothing waits for a call, so its result may be read too early")
