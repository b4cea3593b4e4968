"""A client for a scheduler's address, or one line on why there is none."""

import asyncio
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import distributed

from steplens.core.errors import SteplensError
from steplens.core.redaction import without_secrets

_CONNECT_S = 10


def client_of(address: str) -> Any:
    try:
        _probe(address)
        with warnings.catch_warnings():
            # Only what steplens needs is compared, and in one line.
            warnings.simplefilter("ignore", distributed.versions.VersionMismatchWarning)
            return distributed.Client(address, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        cause = "no answer" if isinstance(error, OSError) else str(error).partition("\n")[0][:120]
        raise SteplensError(
            without_secrets(
                f"cannot reach a Dask scheduler at {address} ({cause}); check that it runs, and "
                "write it as tcp://HOST:8786"
            )
        ) from None


def _probe(address: str) -> None:
    """A client hangs on an unknown scheme, and on another service's port, as the dashboard's."""
    scheme, _ = distributed.comm.parse_address(address)
    distributed.comm.registry.get_backend(scheme)
    if scheme == "tcp":
        # In a notebook this thread has an event loop already.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, _shake_hands(address)).result()


async def _shake_hands(address: str) -> None:
    try:
        link = await asyncio.wait_for(distributed.comm.connect(address, _CONNECT_S), _CONNECT_S)
    except MemoryError:
        # Dask takes the first bytes of any answer for a length.
        raise ValueError("something else answers there") from None
    await link.close()
