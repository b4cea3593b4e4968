"""The folders that an agent may read. Every path that a tool is given is checked here first."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from steplens.core.errors import SteplensError
from steplens.core.notes import format_list, valid_utf8
from steplens.core.recording import SUFFIX
from steplens.fs.files import is_ignored, require_exists, split_selector
from steplens.fs.url import local_path
from steplens.ingest.library import ListedRun, list_runs
from steplens.store.manifest import MANIFEST_NAME


class Folders:
    """The paths that the server was started with. One that is a file can be read only as a run."""

    def __init__(self, paths: Sequence[Path]) -> None:
        for path in paths:
            require_exists(path)
            _require_regular(path, str(path))
        self.roots = list(dict.fromkeys(path.resolve() for path in paths))

    def runs(self) -> Iterator[tuple[str, ListedRun]]:
        """Each run, under a name that `run_path` takes: its whole path, if roots are several."""
        for root in self.roots:
            for run in list_runs(root, follow_links=True, may_follow=self._holds):
                yield (run.name if len(self.roots) == 1 else valid_utf8(str(run.path))), run

    def run_path(self, text: str) -> Path:
        """The path of a run or a baseline, which may end in an `@selector`."""
        path = self._find(text, lambda each: split_selector(each)[0])
        base = Path(str(split_selector(path)[0]))
        if base.is_dir() or base.name == MANIFEST_NAME:
            self._require_links_inside(base if base.is_dir() else base.parent, is_ignored)
        else:
            # A recorded trace is read together with the file of settings beside it.
            self._require_no_link_out(base.parent.glob(f"*{SUFFIX}"))
        return path

    def path(self, text: str) -> Path:
        """The path of anything but a run, such as a config, a checkpoint or a monitor's folder."""
        path = self._find(text, _file_of_prefix)
        if path.is_dir():
            self._require_links_inside(path, lambda _: False)
            for file in (file for file in path.iterdir() if file.is_fifo()):
                _require_regular(file, str(file))
        elif not self._holds(path.parent):
            # An index or a prefix stands for the files beside it.
            raise SteplensError(f"{text} is given alone; start steplens mcp with its folder")
        return path

    def checkpoint_path(self, text: str) -> Path:
        """A checkpoint that is named by a file is read with the shards and the config beside it."""
        if not (path := self.path(text)).is_dir():
            self._require_no_link_out(path.parent.glob("*"))
        return path

    def _find(self, text: str, to_existing: Callable[[Path], object]) -> Path:
        """Looks from each root, and then from the working folder. Nothing outside is looked at.

        `to_existing` gives the file or folder that a path stands for.
        """
        if not text or "\0" in text:
            raise SteplensError(f"{text!r} is no path; call the tool `runs` for some")
        given = local_path(text)
        is_inside = False
        for starts in (self.roots, [Path.cwd()]):
            # `..` is taken out first, so that the path that is checked is the one that is opened.
            paths = dict.fromkeys(Path(os.path.normpath(start / given)) for start in starts)
            inside = [path for path in paths if self._holds(path)]
            is_inside = is_inside or bool(inside)
            targets = {path: Path(str(to_existing(path))) for path in inside}
            found = [p for p, t in targets.items() if self._holds(t) and os.path.exists(t)]  # noqa: PTH110 (it never raises)
            if len(found) > 1:
                raise SteplensError(f"{text} is ambiguous; pass one of {format_list(found)}")
            if found:
                _require_regular(targets[found[0]], text)
                return found[0]
        roots = format_list(self.roots)
        if is_inside:
            raise SteplensError(f"there is no {text} under {roots}; the tool `runs` lists the runs")
        raise SteplensError(f"{text} leads outside what this server may read, which is {roots}")

    def _holds(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        return any(real.is_relative_to(root) for root in self.roots)

    def _require_links_inside(self, folder: Path, is_skipped: Callable[[str], bool]) -> None:
        """Raises if a link at any depth leads out. Folders whose name `is_skipped` are not read."""
        seen = set()
        for parent, folders, files in os.walk(folder, followlinks=True):
            if (real := os.path.realpath(parent)) in seen:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = [name for name in folders if not is_skipped(name)]
            self._require_no_link_out(Path(parent, name) for name in (*folders, *files))

    def _require_no_link_out(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path.is_symlink() and not self._holds(path):
                raise SteplensError(
                    f"{path} is a link out of what this server may read; name a path without it, "
                    "or have the user add the link's target to the paths of steplens mcp"
                )


def _file_of_prefix(path: Path) -> Path:
    """TensorFlow names a checkpoint by what the names of its files start with."""
    return path if os.path.lexists(path) else Path(f"{path}.index")


def _require_regular(path: Path, shown_as: str) -> None:
    if not (path.is_file() or path.is_dir()):
        raise SteplensError(f"{shown_as} is a pipe or device; pass a file or a folder")
