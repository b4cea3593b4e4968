"""Callbacks for Lightning and the Hugging Face Trainer. Neither is imported until needed."""

import os
import sys
from collections.abc import Mapping, ValuesView
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from importlib import import_module
from inspect import signature
from typing import Any

from steplens import metrics
from steplens.core.errors import SteplensError
from steplens.core.monitoring import DEFAULT_FOLDER
from steplens.monitor._monitor import Monitor
from steplens.record.environment import log_errors

_SERIES = (list, tuple, ValuesView)


class _Callback:
    def __init__(self, output: str | os.PathLike[str], options: dict[str, Any]) -> None:
        signature(Monitor).bind(output, **options)
        self._output = output
        self._options = options
        self._monitor: Monitor | None = None
        if options.get("port"):
            # Lightning's first rank starts the others, and they must inherit the folder.
            with suppress(SteplensError):
                metrics.share()

    def _begin(self, step: int) -> None:
        options: dict[str, Any] = {"first_step": step, "framework": "torch"} | self._options
        self._monitor = Monitor(self._output, **options)
        self._monitor._loop.is_manual = True

    def _on_evaluated(self, *_: Any, **__: Any) -> None:
        if self._monitor:
            self._monitor._loop.clock.note_evaluation()

    def _end(self, error: BaseException | None = None) -> None:
        if self._monitor:
            self._monitor._loop.close(error)
        self._monitor = None


class _Lightning(_Callback):
    on_validation_batch_end = _Callback._on_evaluated

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._step = trainer.global_step
        self._samples = 0
        self._begin(self._step)

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, *_: Any
    ) -> None:
        # A batch may be anything, and counting it must never end the job.
        with suppress(Exception):
            self._samples += _length(batch)
        # While gradients accumulate, this stays as it is.
        if self._monitor and trainer.global_step != self._step:
            self._monitor.step(samples=self._samples or None)
            self._step = trainer.global_step
            self._samples = 0

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._end()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._end(exception)

    def __reduce__(self) -> Any:
        return partial(lightning_callback, self._output, **self._options), ()


class _Trainer(_Callback):
    on_prediction_step = _Callback._on_evaluated

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._tokens = state.num_input_tokens_seen
        self._sharing = (1, 1)
        with log_errors("tell which ranks share a batch"):
            self._sharing = _ranks_sharing_a_batch(args, given.get("model"))
        self._begin(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        samples = tokens = None
        # A trainer's subclass may keep other state, and counting must never end the job.
        with suppress(Exception):
            samples, tokens = self._count(args, state)
        if self._monitor:
            self._monitor.step(samples, tokens)

    def _count(self, args: Any, state: Any) -> tuple[int, int | None]:
        """This rank's samples and tokens in the step."""
        tensor, sequence = self._sharing
        # The Trainer adds up the tokens of all ranks, copies too, and only if it is told to.
        tokens = (state.num_input_tokens_seen - self._tokens) // (args.world_size * tensor)
        self._tokens = state.num_input_tokens_seen
        batch = (state.train_batch_size or args.train_batch_size) * args.gradient_accumulation_steps
        # Each reports its part, so that the ranks add up to the job.
        samples = (batch + args.process_index % (tensor * sequence)) // (tensor * sequence)
        return int(samples), max(int(tokens), 0) or None

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end()

    def __reduce__(self) -> Any:
        return partial(trainer_callback, self._output, **self._options), ()


def lightning_callback(output: str | os.PathLike[str] = DEFAULT_FOLDER, **options: Any) -> Any:
    """For `lightning.Trainer(callbacks=[...])`. It takes the keywords of `Monitor`."""
    names = ("lightning.pytorch", "pytorch_lightning")
    loaded = [name for name in names if name in sys.modules] or names[:1]
    bases = tuple(_imported(name).Callback for name in loaded)
    return type("MonitorCallback", (_Lightning, *bases), {})(output, options)


def trainer_callback(output: str | os.PathLike[str] = DEFAULT_FOLDER, **options: Any) -> Any:
    """For `transformers.Trainer(callbacks=[...])`. It takes the keywords of `Monitor`."""
    base = _imported("transformers").TrainerCallback
    return type("MonitorCallback", (_Trainer, base), {})(output, options)


def _imported(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise SteplensError(f"this callback needs {name.partition('.')[0]}; install it") from None


def _ranks_sharing_a_batch(args: Any, model: Any) -> tuple[int, int]:
    """How many have a copy of the same tokens, and over how many each sequence is split.

    The Trainer's arguments need not say: the model, DeepSpeed or Accelerate's launcher may.
    """
    layout = getattr(_imported("accelerate.state").AcceleratorState(), "parallelism_config", None)
    tp, cp, sp = (getattr(layout, f"{axis}_size", None) or 1 for axis in ("tp", "cp", "sp"))
    deepspeed = getattr(getattr(args, "hf_deepspeed_config", None), "config", {})
    autotp = deepspeed.get("tensor_parallel", {}).get("autotp_size")
    return getattr(model, "tp_size", None) or autotp or tp, cp * sp


def _length(batch: Any) -> int:
    """A batch's size: the length of its first tensor, as in Lightning's logging, or 0."""
    if getattr(batch, "ndim", 0):
        return int(batch.size(0) if callable(batch.size) else batch.shape[0])
    batch = vars(batch) if is_dataclass(batch) else batch
    parts = batch.values() if isinstance(batch, Mapping) else batch
    return next(filter(None, map(_length, parts if isinstance(parts, _SERIES) else ())), 0)
