"""The job's process: its settings, and our messages on its stderr.

Only listed settings are stored, as the rest may be secrets.
"""

import os
import platform
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_MAX_ERROR_LENGTH = 200
_MIN_SECRET_LENGTH = 8
_SECRET_NAME = re.compile(r"token|secret|passw|credential|(^|_)key($|_)", re.IGNORECASE)
# A URL's user and password, its query, and what follows "Bearer".
_CREDENTIAL = re.compile(r"(?<=://)[^/\s@]+(?=@)|(?<=\?)[\w.-]+=[^\s'\"]+|(?<=Bearer )\S+")
_PACKAGES = """
    torch jax jaxlib triton flash_attn transformer_engine transformers deepspeed lightning
    accelerate flax optax numpy
"""
_VARIABLES = """
    OMP_NUM_THREADS MKL_NUM_THREADS CUDA_LAUNCH_BLOCKING CUDA_DEVICE_MAX_CONNECTIONS
    CUDA_MODULE_LOADING NVIDIA_TF32_OVERRIDE PYTORCH_CUDA_ALLOC_CONF PYTORCH_ALLOC_CONF
    PYTORCH_NO_CUDA_MEMORY_CACHING NCCL_ALGO NCCL_PROTO NCCL_IB_DISABLE NCCL_P2P_DISABLE
    NCCL_P2P_LEVEL NCCL_NET_GDR_LEVEL NCCL_NVLS_ENABLE NCCL_BUFFSIZE NCCL_MIN_NCHANNELS
    NCCL_MAX_NCHANNELS TORCH_NCCL_AVOID_RECORD_STREAMS TORCH_NCCL_HIGH_PRIORITY
    XLA_PYTHON_CLIENT_PREALLOCATE XLA_PYTHON_CLIENT_MEM_FRACTION JAX_ENABLE_X64
"""
_MAX_VALUE_LENGTH = 200


def job_settings(own: dict[str, object]) -> dict[str, str]:
    """Versions, hardware and listed variables, together with the framework's `own` settings."""
    loaded = (name for name in _PACKAGES.split() if name in sys.modules)
    found: dict[str, object] = {
        "python_version": platform.python_version(),
        "platform": platform.platform(),
        "host_name": socket.gethostname(),
        "cpu": _cpu_model(),
        "cpu_count": os.cpu_count(),
        **{f"{name}_version": getattr(sys.modules[name], "__version__", None) for name in loaded},
        **{name: os.environ.get(name) for name in _VARIABLES.split()},
        **own,
    }
    return {
        name: str(value)[:_MAX_VALUE_LENGTH] for name, value in found.items() if value is not None
    }


def _cpu_model() -> str | None:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or None


def log(message: str) -> None:
    """Writes a line in one piece, since ranks share a stderr. A closed one is no error."""
    with suppress(Exception):
        sys.stderr.write(f"steplens: {message}\n")
        sys.stderr.flush()


@cache
def log_once(message: str) -> None:
    log(message)


def describe_error(error: BaseException) -> str:
    """One line about an error. Credentials are removed, since it is stored where others read."""
    return without_secrets(f"{type(error).__name__}: {error}")


def without_secrets(text: str) -> str:
    """The start of a text's first line, with its secrets masked."""
    line = _mask_variables(text).partition("\n")[0]
    return mask_secrets(line[: 10 * _MAX_ERROR_LENGTH])[:_MAX_ERROR_LENGTH].rstrip(":. ")


def mask_secrets(text: str) -> str:
    """Masks the credentials of URLs, and the values of variables that are named like secrets."""
    return _CREDENTIAL.sub("***", _mask_variables(text))


def _mask_variables(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= _MIN_SECRET_LENGTH and _SECRET_NAME.search(name):
            text = text.replace(value, "***")
    return text


@contextmanager
def log_errors(what: str) -> Iterator[None]:
    """Logs any exception as "could not `what`" and suppresses it, so that the job goes on."""
    try:
        yield
    except Exception as error:
        log(describe_failure(what, error))


def describe_failure(what: str, error: Exception) -> str:
    return f"could not {what} ({describe_error(error)}); the job carries on"
