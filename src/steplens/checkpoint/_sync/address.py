"""Where a sender listens, and the secret that a receiver must prove it has."""

import os
import re
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from steplens.checkpoint._errors import CheckpointError
from steplens.core.errors import os_reason
from steplens.fs import disk

AddressOrFile = str | os.PathLike[str]

LOOPBACK = "127.0.0.1"
_MIN_SECRET_CHARS = 16
_MAX_FILE_BYTES = 1024
_URL = re.compile(
    r"tcp://(?P<secret>[!-?A-~]*)@(?:\[(?P<ip6>[\w:.%]+)\]|(?P<host>[\w.-]+)):(?P<port>[0-9]{1,5})"
)


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    secret: str = field(repr=False)

    @classmethod
    def new(cls, host: str) -> "Address":
        """One with a fresh secret, and a port that is yet to be chosen."""
        return cls(host, 0, secrets.token_urlsafe(32))

    @classmethod
    def parse(cls, text: str) -> "Address":
        found = _URL.fullmatch(text.strip())
        # The text is not repeated, since it may hold the secret.
        if not found or not 0 < int(found["port"]) < 1 << 16:
            raise CheckpointError(
                "that is no address for weights; pass a file's path, or tcp://SECRET@HOST:PORT"
            )
        if len(found["secret"]) < _MIN_SECRET_CHARS:
            raise CheckpointError(
                f"the address's secret could be guessed; use {_MIN_SECRET_CHARS} or more random "
                "characters, as from `openssl rand -hex 16`"
            )
        return cls(found["ip6"] or found["host"], int(found["port"]), found["secret"])

    def __str__(self) -> str:
        """Without the secret."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"tcp://{self.secret}@{self}"


def parse_place(given: AddressOrFile) -> Address | Path:
    """An address, or the file that holds one."""
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise CheckpointError(f"{given!r:.40} is no address; pass a file's path, or a tcp:// URL")
    text = os.fspath(given)
    is_url = "://" in text or re.fullmatch(r"[^/]*:[0-9]+", text.strip())
    return Address.parse(text) if is_url else Path(text)


def read_address(path: Path) -> Address | None:
    """The address in a file, or None if there is no file yet."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise CheckpointError(
            f"cannot read the address in {path}: {os_reason(error)}; name a file of this user's"
        ) from None
    try:
        return Address.parse(data.decode("utf-8-sig", errors="replace")) if data else None
    except CheckpointError:
        raise CheckpointError(f"{path} holds no address for weights; name another file") from None


def write_address(path: Path, address: Address) -> None:
    """Writes a file that only its owner can read. It replaces nothing but an earlier address."""
    read_address(path)
    with disk.write_errors(path, error_type=CheckpointError):
        # A file that is replaced would hand on its permissions.
        path.unlink(missing_ok=True)
        disk.make_parents(path)
        with disk.new_file(path, mode=0o600) as file:
            file.write(f"{address.url}\n".encode())
