"""Asks the in-process API as VisualDL's client would."""

import gzip
import json

import pytest

from steplens.compat.visualdl.api import create_profiler_api_call


class Client:
    def __init__(self, logdir, **defaults):
        self.call, self.defaults = create_profiler_api_call(logdir), defaults

    def envelope(self, route, **params):
        body, _, headers = self.call(route, self.defaults | params)
        return json.loads(gzip.decompress(body) if headers else body, parse_constant=pytest.fail)

    def __call__(self, route, **params):
        envelope = self.envelope(route, **params)
        assert (envelope["status"], envelope["msg"]) == (0, ""), route
        return envelope["data"]


def client_of(folder, content, name="w_time_1.paddle_trace.json"):
    """Of a log folder with this one file, whose worker and span are then the default."""
    folder.mkdir(exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    ask = Client(folder, run=str(folder), time_unit="us")
    (worker,) = ask("workers", view="Trace")
    (span,) = ask("spans", worker=worker)
    ask.defaults |= {"worker": worker, "span": span}
    return ask


def cells(rows, *columns):
    return [tuple(row[column] for column in columns) for row in rows]
