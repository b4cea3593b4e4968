"""From a path or URL to its folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._storage.folder import Folder
from steplens.checkpoint._storage.local import LocalFolder
from steplens.checkpoint._storage.remote import RemoteFolder
from steplens.fs.url import Url, is_url

Location = str | os.PathLike[str] | Url
Options = Mapping[str, Any] | None


def folder_at(location: Location, options: Options = None, follow_links: bool = False) -> Folder:
    """What is there may turn out to be a file, or nothing."""
    if isinstance(location, Url):
        return RemoteFolder(location)
    text = str(location) if is_url(str(location)) else os.fspath(location).removeprefix("file://")
    if not text or "\0" in text:
        raise CheckpointError(f"{text!r} is no path; pass a checkpoint's folder or file")
    if is_url(text):
        return RemoteFolder(Url(text, options=options))
    return LocalFolder(Path(text).expanduser(), follow_links)
