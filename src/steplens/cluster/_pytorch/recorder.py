"""Records each op on fake tensors, its stream, and when each tensor is allocated and freed."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    UnsupportedOperatorException,
)
from torch.utils._python_dispatch import TorchDispatchMode

from steplens.cluster._graphs.graph import MAIN_STREAM, MemoryBlock, OpGraph
from steplens.cluster._pytorch import kernels
from steplens.cluster._pytorch.kernels import Arguments, iter_tensors
from steplens.cluster._pytorch.substitutes import SUBSTITUTES, assumed_value, propagate_value
from steplens.core import torch_compat
from steplens.core.errors import SteplensError
from steplens.costs.ops import SYNC, VIEW, Kernel

_aten = torch.ops.aten
_IGNORED_NAMESPACES = ("prim", "profiler")
_OTHER_WORKSPACE = (
    "this build of PyTorch gives an LSTM on a CPU other working memory than is counted here; "
    "measure the peak with Cluster()"
)
_WAIT = "_c10d_functional::wait_tensor"
_WRAP = "_c10d_functional::_wrap_tensor_autograd"


class _FakeStreams:
    """Streams and events for fake CPU tensors, so that FSDP2 overlaps as it does on a GPU."""

    def __init__(self) -> None:
        self._numbers: dict[object, int] = {torch.cpu.current_stream(): MAIN_STREAM}
        self.tails: dict[int, set[int]] = defaultdict(set)
        """The ops that whatever comes next on each stream has to follow."""

    def number(self, stream: object = None) -> int:
        """Return the number of a stream or a process group, by default of the current stream."""
        return self._numbers.setdefault(stream or torch.cpu.current_stream(), len(self._numbers))

    @contextmanager
    def patch_streams(self) -> Iterator[None]:
        def record(event: Any, stream: object = None) -> None:
            event.recorded = self.tails, set(self.tails[self.number(stream)])

        def record_event(stream: object, event: Any = None) -> Any:
            record(event := event or torch.cpu.Event(), stream)
            return event

        def wait(event: Any, stream: object = None) -> None:
            step, ops = getattr(event, "recorded", (None, ()))
            if step is self.tails:
                self.tails[self.number(stream)].update(ops)

        with (
            patch.multiple(torch.cpu.Event, record=record, wait=wait),
            patch.multiple(
                torch.cpu.Stream,
                create=True,
                record_event=record_event,
                wait_event=lambda stream, event: wait(event, stream),
                wait_stream=lambda stream, other: wait(record_event(other), stream),
            ),
        ):
            yield


class OpRecorder(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that builds the graph of the ops between `begin` and `end`."""

    def __init__(self, on_cpu: bool) -> None:
        super().__init__()
        self.graph = OpGraph()
        self.streams = _FakeStreams()
        self.stage = "building"
        """It goes on to `warming up`, `recording` and `done`."""
        self.in_optimizer = self.is_paused = self.has_optimizer = False
        self._on_cpu = on_cpu
        self._live: dict[int, int] = {}
        """The index of each live storage's block."""
        self._watched: dict[int, weakref.ref[Any]] = {}

    def begin(self) -> None:
        """Start to record. What is alive now existed before the step."""
        alive = {key: self.graph.blocks[i] for key, i in self._live.items()}
        self.graph.blocks = list(alive.values())
        self._live = {key: i for i, key in enumerate(alive)}
        self.streams.tails = defaultdict(set)
        self.stage = "recording"

    def end(self) -> None:
        self.stage = "done"
        nodes = self.graph.nodes
        phases = [node.phase for node in nodes]
        if self.has_optimizer and "optimizer" not in phases:
            self.graph.notes.warn(
                "no_update",
                "an optimizer was made, but the second step did not run it, so its time is left "
                "out, and maybe its state; have every step update, whatever values it reads",
            )
        if "backward" in phases:
            # Ops between the backward pass and the optimizer, such as clipping, are not forward.
            for index in range(len(phases) - phases[::-1].index("backward"), len(phases)):
                if phases[index] == "forward":
                    nodes[index] = nodes[index]._replace(phase="other")
        # Memory that was restored after the last op belongs to the next step.
        for block in self.graph.blocks:
            if block.made_by == len(nodes):
                block.bytes = 0
                block.made_by = block.freed_after = None

    def synchronize(self) -> None:
        if self.stage == "recording":
            stream = self.streams.number()
            tails = set().union(*self.streams.tails.values())
            sync = Kernel("synchronize", SYNC)
            op = self.graph.add(sync, self._phase, stream=stream, after=tails)
            self.streams.tails[stream] = {op}

    def resized(self, storage: Any) -> None:
        """Follow a storage's new size, which is how FSDP2 frees and restores gathered weights."""
        self._free(storage._cdata)
        self._block_of(storage, MemoryBlock(None, None, storage.nbytes(), "weights"), is_new=True)

    @property
    def _phase(self) -> str:
        if torch._C._current_graph_task_id() >= 0:
            return "backward"
        return "optimizer" if self.in_optimizer else "forward"

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            # A DTensor turns the op into collectives and local ops, which come back here.
            return NotImplemented
        if op._schema.name == _WAIT:
            return args[0]
        if self.is_paused or op.namespace in _IGNORED_NAMESPACES:
            return op(*args, **kwargs)
        if (result := self._decomposed(op, args, kwargs)) is not NotImplemented:
            return result
        arguments = kernels.bind_arguments(op, args, kwargs)
        _check_arguments(op, arguments)
        # What `torch.tensor` lifts is its result, and no second tensor.
        inputs = () if op is _aten.lift_fresh.default else iter_tensors(list(arguments.values()))
        reads = [block for tensor in inputs for block in self._blocks(tensor, False)]
        result, is_sync = self._run(op, args, kwargs)
        if op is _aten.mkldnn_rnn_layer.default:
            result = kernels.with_workspace(arguments, result)
            if self.stage == "recording" and not kernels.is_workspace_known():
                self.graph.notes.warn("lstm_workspace", _OTHER_WORKSPACE)
        propagate_value(op, args, result)
        known = len(self.graph.blocks)
        made = [b for t in iter_tensors(result) for b in self._blocks(t, True) if b >= known]
        mutated = kernels.mutated_tensors(op, arguments)
        changed = [block for tensor in mutated for block in self._blocks(tensor, False)]
        for block in changed if self._phase == "optimizer" else ():
            if self.graph.blocks[block].role == "input":
                self.graph.blocks[block].role = "weights"
        if self.stage == "recording":
            self._add(op, arguments, result, reads, [*made, *changed], is_sync)
        return result

    def _decomposed(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Under `inference_mode`, ops that are made of others arrive whole."""
        stays_fused = op._opname == "_fused_rms_norm" and not self._on_cpu
        if stays_fused or not torch.is_inference_mode_enabled():
            return NotImplemented
        with self:
            result = NotImplemented
            if not self._on_cpu and op in SUBSTITUTES:
                result = SUBSTITUTES[op](*args, **kwargs)
            return op.decompose(*args, **kwargs) if result is NotImplemented else result

    def _run(self, op: Any, args: Any, kwargs: Any) -> tuple[Any, bool]:
        """Return the op's result, and whether the host had to wait for a value."""
        try:
            return op(*args, **kwargs), False
        except DataDependentOutputException:
            what = "{n} {value|values} that the step reads from a tensor"
            self._note_assumption("values_assumed", what, "1, false, or finite")
            # An optimizer keeps its count of steps on the host, so reading that does not wait.
            waits = not (self._on_cpu or self.in_optimizer)
            return op is _aten._local_scalar_dense.default and assumed_value(args[0]), waits
        except DynamicOutputShapeException:
            what = "{n} {shape|shapes} that depend on data"
            self._note_assumption("shapes_bounded", what, "the largest")
            return _largest_result(op, args), False
        except UnsupportedOperatorException:
            if op.namespace != "c10d":
                raise
            return torch_compat.finished_collective(op, args), False

    def _note_assumption(self, kind: str, what: str, taken: str) -> None:
        if self.stage == "recording" and not self.in_optimizer:
            message = f"fake tensors hold no data: {what} {{was|were}} taken as {taken}"
            self.graph.notes.warn(kind, message)

    def _add(
        self, op: Any, args: Arguments, result: Any, reads: list[int], writes: list[int], sync: bool
    ) -> None:
        caller = stream = self.streams.number()
        if operation := kernels.collective_operation(op):
            kernel = kernels.describe_collective(op, operation, args, result)
            if op.namespace == "c10d":
                # Its schema does not say that it writes to its first argument.
                first = iter_tensors(next(iter(args.values())))
                writes += [block for tensor in first for block in self._blocks(tensor, False)]
            # An asynchronous collective runs on its group's stream, and any other on the caller's.
            if op.namespace != "c10d" or torch_compat.is_async_collective(args):
                stream = self.streams.number(kernel.group)
        elif op is _aten._local_scalar_dense.default or sync or op._schema.name == _WRAP:
            kernel = Kernel(op._schema.name, SYNC if sync else VIEW)
        else:
            kernel = kernels.describe_op(op, args, result, self._on_cpu)
        after = set() if kernel.kind == VIEW else self.streams.tails[caller]
        index = self.graph.add(kernel, self._phase, reads, writes, stream=stream, after=after)
        if kernel.kind != VIEW:
            self.streams.tails[stream] = {index}

    def _blocks(self, tensor: Any, is_new: bool) -> list[int]:
        if tensor.layout != torch.strided:
            self.is_paused = True
            parts = tensor._indices(), tensor._values()
            self.is_paused = False
            return [index for part in parts for index in self._blocks(part, is_new)]
        if tensor.device.type == "meta":
            return []
        storage = tensor.untyped_storage()
        if (index := self._live.get(storage._cdata)) is None:
            layout = tuple(tensor.shape), kernels.trace_dtype(tensor.dtype)
            block = MemoryBlock(*layout, storage.nbytes(), self._role() if is_new else "input")
            index = self._block_of(storage, block, is_new)
        if isinstance(tensor, torch.nn.Parameter):
            self.graph.blocks[index].role = "weights"
        return [index]

    def _role(self) -> str:
        if self.stage == "building":
            return "input"
        roles = {"forward": "activation", "backward": "gradient", "optimizer": "temporary"}
        is_first_update = self.stage == "warming up" and self._phase == "optimizer"
        return "optimizer_state" if is_first_update else roles[self._phase]

    def _block_of(self, storage: Any, block: MemoryBlock, is_new: bool) -> int:
        key = storage._cdata
        if is_new and self.stage == "recording":
            block.made_by = len(self.graph.nodes)
        if key not in self._watched:
            self._watched[key] = weakref.ref(storage, lambda _: self._on_deleted(key))
        self._live[key] = self.graph.add_block(block)
        return self._live[key]

    def _on_deleted(self, key: int) -> None:
        del self._watched[key]
        self._free(key)

    def _free(self, key: int) -> None:
        if (index := self._live.pop(key, None)) is not None and self.stage == "recording":
            block = self.graph.blocks[index]
            block.freed_after = max(len(self.graph.nodes) - 1, block.made_by or 0)
            # A parameter's gradient outlasts the backward pass.
            if block.role == "gradient" and self._phase == "backward":
                block.role = "temporary"


def _check_arguments(op: Any, arguments: Arguments) -> None:
    """Autograd would abort the process on a fake CUDA tensor, and give real ones fake gradients."""
    device = arguments.get("device")
    if isinstance(device, torch.device) and device.type not in ("cpu", "meta"):
        raise SteplensError(
            f"the step asks for a tensor on {device}; use the device that `build` is given"
        )
    for tensor in iter_tensors(list(arguments.values())):
        if tensor.requires_grad and not isinstance(tensor, FakeTensor) and not tensor.is_meta:
            raise SteplensError(
                f"{op._schema.name} was given a real tensor that needs a gradient; make the model "
                "inside `build`"
            )


def _largest_result(op: Any, args: Any) -> Any:
    source = args[0]
    if op is _aten.nonzero.default:
        return source.new_empty((source.numel(), source.dim()), dtype=torch.int64)
    if op is _aten.masked_select.default:
        return source.new_empty(torch.broadcast_shapes(source.shape, args[1].shape).numel())
    if op is _aten.index.Tensor:
        indices = []
        for index in args[1]:
            if index is not None and index.dtype == torch.bool:
                indices += [index.new_empty(index.numel(), dtype=torch.int64)] * index.dim()
            else:
                indices.append(index)
        return op(source, indices)
    raise SteplensError(
        f"the shape that {op._schema.name} gives depends on data, which fake tensors lack; give "
        "it a fixed size, or record the step and use Workload.from_run"
    )
