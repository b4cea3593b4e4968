"""Breaks every way of writing to a disk, in forked children of one process that has no threads.

`python -m tests.fs.faults FOLDER` records each scenario's failure, or None, in `outcomes.json`.
"""

import contextlib
import errno
import io
import itertools
import json
import os
import pickle
import resource
import shutil
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import steplens
from steplens import SteplensError, checkpoint
from steplens.cli.main import main as cli
from steplens.fs import disk
from steplens.fs.output import OutputPath
from tests import traces
from tests.checkpoint.samples import assert_holds, contents, numbered

STATES = [{"w": numbered(40, 6) + n, f"only{n}": numbered(3)} for n in range(3)]
CHANGES = {f"os.{name}" for name in ("mkdir", "rename", "link", "remove", "rmdir", "chmod")}
CHANGES |= {"os.truncate", "os.chown"}
RACES = 200
# For the commands that take long, and that publish with the same code as a faster one.
FEW_RACES = int(os.environ.get("STEPLENS_TEST_RACES", 6))
KINDS = ("each_operation", "full_disk", "races")


def command(*words):
    """As the user sees it: a failure is one line and exit code 2."""
    out, err = io.TextIOWrapper(io.BytesIO()), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = cli(list(map(str, words)))
    if code:
        assert (code, err.getvalue().count("\n")) == (2, 1), err.getvalue()
        raise SteplensError(err.getvalue())


def of_trace(name, inputs, version, out):
    command(name, inputs / f"{version}.json", "-o", out, "--overwrite")


def save(inputs, version, out):
    checkpoint.save(out, STATES[version], overwrite=True)


def convert(format, inputs, version, out):
    checkpoint.convert(inputs / f"state{version}", out, format, overwrite=True)


def write_plainly(inputs, version, out):
    OutputPath(out, "a file", Path.is_file, overwrite=True).write(b"%d" % version * 100_000)


def opens_as_run(out, version):
    assert len(steplens.open(out).steps()) == version + 2


def opens_as_baseline(out, version):
    steplens.compare(out, out)


def opens_as_report(out, version):
    assert out.read_text().endswith("</html>\n")


def opens_as_checkpoint(out, version):
    assert_holds(out, STATES[version])


@dataclass(frozen=True)
class WritePath:
    name: str
    write: Callable
    opens: Callable
    has_renameat2: bool = True
    races: int = FEW_RACES


PATHS = {
    "json": WritePath("out.json", partial(of_trace, "export"), opens_as_run),
    "gzip_plain_renames": WritePath("o.json.gz", partial(of_trace, "export"), opens_as_run, False),
    "run": WritePath("out", partial(of_trace, "export"), opens_as_run),
    "baseline": WritePath("out.json", partial(of_trace, "baseline"), opens_as_baseline),
    "report": WritePath("out.html", partial(of_trace, "report"), opens_as_report),
    "save": WritePath("out", save, opens_as_checkpoint, races=RACES),
    "save_plain_renames": WritePath("out", save, opens_as_checkpoint, False, RACES),
    "convert": WritePath("out", partial(convert, "dcp"), opens_as_checkpoint, races=RACES),
    "convert_plain_renames": WritePath("out", partial(convert, "dcp"), opens_as_checkpoint, False),
    "file": WritePath("out", write_plainly, lambda out, version: None, races=RACES),
    "convert_file": WritePath("out.safetensors", partial(convert, None), opens_as_checkpoint),
}


def start(work):
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            result = "done", work()
        except SteplensError as error:
            result = "refused", str(error)
        except BaseException:
            result = "bug", traceback.format_exc()
        with os.fdopen(writer, "wb") as pipe:
            pickle.dump(result, pipe)
        os._exit(0)
    os.close(writer)
    return pid, reader


def finish(pid, reader):
    with os.fdopen(reader, "rb") as pipe:
        data = pipe.read()
    if os.WIFSIGNALED(status := os.waitpid(pid, 0)[1]):
        assert os.WTERMSIG(status) in (signal.SIGKILL, signal.SIGXFSZ)
        return "killed", None
    how, result = pickle.loads(data)
    assert how != "bug", result
    assert how != "refused" or "\n" not in result.strip()
    return how, result


def in_child(work):
    how, result = finish(*start(work))
    assert how == "done", result
    return result


def at_operation(number, fault):
    """Calls `fault` just before that change to a file. Returns a counter of the changes."""
    counter = itertools.count()

    def count():
        if next(counter) == number:
            fault()

    def audit(event, arguments):
        is_opening = event == "open" and not isinstance(arguments[0], int)
        if event in CHANGES or (is_opening and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            count()

    def counted(function, *arguments):
        count()
        return function(*arguments)

    sys.addaudithook(audit)
    for module, name in ((os, "fsync"), (os, "write"), (os, "pwrite"), (disk, "_rename")):
        setattr(module, name, partial(counted, getattr(module, name)))
    return counter


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def limit_size(nbytes, action):
    """The kernel then fails, or kills, in the middle of a write."""
    signal.signal(signal.SIGXFSZ, action)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, nbytes))


def snapshot(out):
    return contents(out) if out.is_dir() else {"": out.read_bytes()}


class Scenario:
    def __init__(self, path, inputs, folder):
        self.path = path
        self.write = partial(path.write, inputs)
        self.folder = folder
        self.out = folder / "here" / path.name
        self.wholes = in_child(self._wholes)

    def _wholes(self):
        """The bytes of each version, which is opened once, here."""
        found = []
        for version in range(3):
            self.write(version, out := self.folder / str(version) / self.path.name)
            self.path.opens(out, version)
            found.append(snapshot(out))
        assert found[0] != found[1] != found[2]
        return found

    def reset(self):
        shutil.rmtree(self.out.parent, ignore_errors=True)
        shutil.copytree(self.folder / "0", self.out.parent)

    def attempt(self, prepare):
        """Replaces version 0 with version 1, and checks what that leaves."""

        def work():
            counter = prepare()
            self.write(1, self.out)
            return counter and next(counter)

        self.reset()
        how, result = finish(*start(work))
        if how == "killed" and not self.path.has_renameat2 and not self.out.exists():
            self.was_hidden = True
            checkpoint.open(self.out)
        assert snapshot(self.out) in (self.wholes[1:2] if how == "done" else self.wholes[:2])
        if how == "refused" and snapshot(self.out) == self.wholes[0]:
            assert "cannot write" in result
            assert not self.leftovers()
        # The next run clears up, and a conversion goes on. Polars would leave threads here.
        if self.path.opens is opens_as_checkpoint:
            self.write(1, self.out)
            assert snapshot(self.out) == self.wholes[1]
            assert [*self.out.parent.iterdir()] == [self.out]
        else:
            disk.write_file(other := self.out.with_name("other"), b"")
            assert {*self.out.parent.iterdir()} == {self.out, other}
        return how, result

    def leftovers(self):
        return {*self.out.parent.iterdir()} - {self.out, disk.resumable_workdir(self.out)}

    def each_operation(self):
        self.was_hidden = False
        _, count = self.attempt(partial(at_operation, -1, None))
        assert count >= 4
        for number in range(count):
            assert self.attempt(partial(at_operation, number, kill))[0] == "killed"
            self.attempt(partial(at_operation, number, fail))
        assert self.was_hidden == (self.out.is_dir() and not self.path.has_renameat2)

    def full_disk(self):
        largest = max(map(len, self.wholes[1].values()))
        for nbytes in (0, largest - 1):
            assert self.attempt(partial(limit_size, nbytes, signal.SIG_IGN))[0] == "refused"
        assert self.attempt(partial(limit_size, largest // 2, signal.SIG_DFL))[0] == "killed"

    def races(self):
        def run(version):
            return self.write(version, self.out)

        with racers(run) as race:
            for number in range(self.path.races):
                self.reset()
                if number % 4 == 0:
                    shutil.rmtree(self.out.parent)
                winners = race()
                assert snapshot(self.out) in [self.wholes[version] for version in winners]


@contextlib.contextmanager
def racers(run):
    """Yields a function that has two processes `run` at once, and returns those not refused."""

    def serve(version, orders, answers):
        while os.read(orders, 1) == b"g":
            answer = b"b"
            try:
                run(version)
                answer = b"d"
            except SteplensError:
                answer = b"r"
            finally:
                os.write(answers, answer)

    pipes = {version: (*os.pipe(), *os.pipe()) for version in (1, 2)}
    children = [start(partial(serve, v, own[0], own[3])) for v, own in pipes.items()]

    def race():
        for own in pipes.values():
            os.write(own[1], b"g")
        answers = {version: os.read(own[2], 1) for version, own in pipes.items()}
        assert b"b" not in answers.values()
        return [version for version, answer in answers.items() if answer == b"d"]

    try:
        yield race
    finally:
        for own in pipes.values():
            os.write(own[1], b"q")
        for child in children:
            finish(*child)


def cache_scenarios(inputs, folder):
    def read():
        run = steplens.open(inputs / "1.json")
        assert len(run.steps()) == 3

    def attempt(prepare):
        def work():
            counter = prepare()
            read()
            return counter and next(counter)

        shutil.rmtree(folder, ignore_errors=True)
        how, result = finish(*start(work))
        assert how != "refused"
        in_child(read)
        assert [path.suffix for path in folder.iterdir()] == [".steplens-cache"]
        return how, result

    def each_operation():
        _, count = attempt(partial(at_operation, -1, None))
        assert count >= 3
        for number in range(count):
            assert attempt(partial(at_operation, number, kill))[0] == "killed"
            attempt(partial(at_operation, number, fail))

    def full_disk():
        assert attempt(partial(limit_size, 100, signal.SIG_IGN))[0] == "done"
        assert attempt(partial(limit_size, 100, signal.SIG_DFL))[0] == "killed"

    def races():
        with racers(lambda _: steplens.open(inputs / "1.json")._dataset.parts[0].load()) as race:
            for _ in range(max(RACES // 4, FEW_RACES)):
                shutil.rmtree(folder, ignore_errors=True)
                assert race() == [1, 2]
                assert len([*folder.iterdir()]) == 1
        in_child(read)

    os.environ["STEPLENS_CACHE"] = str(folder)
    return {"each_operation": each_operation, "full_disk": full_disk, "races": races}


def import_what_children_will(inputs, folder):
    """Once, so that a child starts at no cost. Importing Polars starts none of its threads."""

    def modules():
        for name, path in PATHS.items():
            path.write(inputs, 0, folder / name / path.name)
        return [name for name in sys.modules if name.startswith(("steplens.", "plotly.", "rich."))]

    for name in in_child(modules):
        __import__(name)


def main(folder):
    sys.dont_write_bytecode = True
    os.environ["STEPLENS_CACHE"] = str(folder / "shared-cache")
    inputs = folder / "inputs"
    for version, state in enumerate(STATES):
        traces.write(inputs / f"{version}.json", traces.training(version + 2))
        checkpoint.save(inputs / f"state{version}", state)
    import_what_children_will(inputs, folder / "warm")
    system_call = disk._renameat2
    outcomes = {}
    for name in [*PATHS, "cache"]:
        if name == "cache":
            checks = cache_scenarios(inputs, folder / name)
        else:
            disk._renameat2 = system_call if PATHS[name].has_renameat2 else lambda: None
            scenario = Scenario(PATHS[name], inputs, folder / name)
            checks = {kind: getattr(scenario, kind) for kind in KINDS}
        for kind, check in checks.items():
            try:
                check()
                outcomes[f"{name} {kind}"] = None
            except Exception:
                outcomes[f"{name} {kind}"] = traceback.format_exc()
    (folder / "outcomes.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
