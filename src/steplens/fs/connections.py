"""fsspec file systems, set up for steplens and kept, as making one takes longer than a request."""

import os
import re
from threading import Lock
from typing import Any

from steplens.core.redaction import has_password
from steplens.fs.failures import StoreError, worded
from steplens.fs.url import Url

_MAX_KEPT = 16
# Stores that have no folders, and asked for one would make a bucket.
_FLAT = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_FLAT |= dict.fromkeys(("az", "abfs", "abfss"), "adlfs")
_DRIVERS = _FLAT | {"http": "aiohttp", "https": "aiohttp", "hf": "huggingface_hub"}
_SETTINGS = ("AWS_", "AZURE_", "GOOGLE_", "HF_")

_by_session: dict[object, tuple[Any, str]] = {}
_by_server: dict[object, Any] = {}
_lock = Lock()


def connection(url: Url) -> tuple[Any, str]:
    """The file system, and the path of `url` in it."""
    with _lock:
        # An event loop does not survive a fork.
        if (key := (os.getpid(), url.session)) not in _by_session:
            _keep(_by_session, key, _connected(url))
        system, root = _by_session[key]
    root, mark, query = root.partition("?") if url.is_web else (root, "", "")
    return system, url.under(root) + mark + query


def forget_connections() -> None:
    """After a failure, so that credentials that are put right take effect."""
    with _lock:
        _by_server.clear()


def has_folders(url: Url) -> bool:
    return _scheme(url) not in _FLAT


def _keep(kept: dict[object, Any], key: object, value: object) -> None:
    kept[key] = value
    if len(kept) > _MAX_KEPT:
        del kept[next(iter(kept))]


def _scheme(url: Url) -> str:
    return url.given.partition("://")[0].rpartition("::")[2]


def _connected(url: Url) -> tuple[Any, str]:
    if not has_folders(url) and has_password(url.given):
        raise StoreError(
            f"{url}: {_scheme(url)}:// takes no credentials in the URL; give them as to the "
            "store's own tools, such as in the environment"
        )
    if has_folders(url) or "::" in url.given or "?" in url.given:
        return _connect(url)
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
    key = repr(
        (os.getpid(), re.findall(r"^\w+://(?:[^/]*@[^/]*)?", url.given), url.options, settings)
    )
    if key not in _by_server:
        _keep(_by_server, key, _connect(url)[0])
    return _by_server[key], _by_server[key]._strip_protocol(url.given)


def _connect(url: Url) -> tuple[Any, str]:
    import fsspec

    if (scheme := _scheme(url)) not in (*fsspec.available_protocols(), *fsspec.registry):
        raise StoreError(f"{url}: fsspec knows no {scheme}://; check the URL")
    try:
        # A shared instance would answer from listings that it made for someone else.
        options = {"skip_instance_cache": True, **(url.options or {})}
        system, root = fsspec.core.url_to_fs(url.given, **options)
    except ImportError:
        driver = _DRIVERS.get(scheme)
        advice = f"pip install {driver}" if driver else "install its fsspec driver"
        raise StoreError(f"{url}: the driver for {scheme}:// is not installed; {advice}") from None
    except Exception as error:
        raise worded(error, str(url), url.given) from None
    system.dircache.use_listings_cache = False
    if type(system).__name__ == "S3FileSystem":
        _tune_s3(system)
    return system, root


def _tune_s3(system: Any) -> None:
    from botocore.config import Config

    own: dict[str, Any] = {"max_pool_connections": 64}
    # Left alone, s3fs tries 5 times what botocore tries 5 times, and each of our tries is 25.
    system.retries = 1
    if "AWS_MAX_ATTEMPTS" not in os.environ:
        own["retries"] = {"total_max_attempts": 3}
    # We read ranges. With one, Amazon sends no checksum, and other servers that of the whole.
    if "response_checksum_validation" in Config.OPTION_DEFAULTS:
        own["response_checksum_validation"] = "when_required"
    system.config_kwargs = own | system.config_kwargs
