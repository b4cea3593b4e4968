"""Which phase of a training step a name stands for."""

import re

# PyTorch's ops.
BACKWARD_OP = re.compile(
    r"autograd::engine::evaluate_function|torch::autograd::|\w+Backward\d*$"
    r"|torch\.distributed\.ddp\.reducer::"
)
GRADIENT_NODE = re.compile(r"\w+Backward\d*$")
OPTIMIZER_UPDATE = re.compile(r"Optimizer\.step#|Optimization Step$")

# Ranges, as `normalize_range_name` gives them. Input and optimizer must match the whole name.
INPUT_RANGE = re.compile(
    r"data[_ -]?load(ing|er)?|(load|get|next|fetch(ing)?)[_ -](batch|data)"
    r"|wait_for_(training_)?batch|(inplace_)?copy_batch_to_gpu|load batch \d+ from dataloader.*"
)
OPTIMIZER_RANGE = re.compile(
    r"optimizer|(opt|optim|optimizer|optimization)[._ -]?step|(optimizer[._ ])?zero[_ ]grad"
    r"|optimizer\.\w+#.*|\w+optimizer\w*\.step"
)
FORWARD_RANGE = re.compile(r"forward|(?<![a-z])fwd(?![a-z])")
BACKWARD_RANGE = re.compile(r"backward|backprop|(?<![a-z])bwd(?![a-z])")

# The scopes in the name of an op that XLA or TensorFlow has compiled.
OPTIMIZER_SCOPE = re.compile(r"(^|/)(Adam\w*|SGD|RMSprop|LAMB|optimizer)/|:ResourceApply")
BACKWARD_SCOPE = re.compile(r"transpose\(jvp|(^|/)(gradient_tape|gradients)/")
FORWARD_SCOPE = re.compile(r"jvp\(")

# The frames of a call stack, one a line.
BACKWARD_STACK = re.compile(
    r"autograd::Engine::|autograd/graph\.py|\): _?(engine_run_)?backward$", re.M
)
OPTIMIZER_STACK = re.compile(r"[/\\]optim[/\\]")
INPUT_STACK = re.compile(r"[/\\]utils[/\\]data[/\\]")
FORWARD_STACK = re.compile(r"\): (_call_impl|forward)$", re.M)

_MAX_RANGE_CHARS = 200


def is_forward_range(name: str) -> bool:
    normalized = normalize_range_name(name)
    return bool(FORWARD_RANGE.search(normalized)) and not BACKWARD_RANGE.search(normalized)


def is_backward_range(name: str) -> bool:
    normalized = normalize_range_name(name)
    return bool(BACKWARD_RANGE.search(normalized)) and not FORWARD_RANGE.search(normalized)


def normalize_range_name(name: str) -> str:
    """A range's name in lower case, without torchrec's `##`, a serial number or `()`."""
    return name[:_MAX_RANGE_CHARS].lstrip("# ").rstrip("#_ 0123456789()").lower()
