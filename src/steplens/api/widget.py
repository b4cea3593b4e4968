"""The page's timeline as a notebook widget. It asks the kernel for what the page asks the server.

Requests and replies are the widget's own messages, so a remote kernel needs no port.
"""

from typing import Any

import anywidget
import traitlets

from steplens.analysis.selection import in_steps
from steplens.api.operation import parameters_of, parse_arguments
from steplens.api.timeline import ROUTES, RunTimeline
from steplens.core.errors import SteplensError, check_counts, check_type
from steplens.core.notes import valid_utf8
from steplens.core.numbers import Numbers, NumberSet
from steplens.store.dataset import Dataset
from steplens.views.scripts import bundle, static_text
from steplens.views.serialization import to_json

_ROUTES = {route.__name__: route for route in ROUTES}


class Timeline(anywidget.AnyWidget):
    """The timeline of a run. It shows when it is a cell's last line, or is passed to `display`."""

    _esm = bundle("widget")
    # As `_css` these would restyle the whole notebook.
    _style = traitlets.Unicode(static_text("style.css")).tag(sync=True)
    _state = traitlets.Dict().tag(sync=True)
    """What the page would have in its address."""
    height = traitlets.Int().tag(sync=True)

    def __init__(
        self, dataset: Dataset, rank: Numbers, steps: Numbers, search: str, height: int
    ) -> None:
        check_type("search", search, str, "give part of a name")
        check_counts(height=height)
        narrowing = {"rank": NumberSet.of(rank), "steps": NumberSet.of(steps)}
        state = {name: str(numbers) for name, numbers in narrowing.items() if numbers is not None}
        chosen = dataset.select(state.get("rank"), state.get("steps"))
        if chosen.steps is not None:
            state["show"] = _place_of_steps(chosen, chosen.steps)
        super().__init__(_state=state | {"search": search}, height=height)
        self._timeline = RunTimeline(dataset)
        self.on_msg(self._reply)

    def __repr__(self) -> str:
        return f"<Timeline of {self._timeline.dataset.path!r}; it needs a notebook with anywidget>"

    def _reply(self, _: object, request: dict[str, Any], buffers: object) -> None:
        reply = {"id": request["id"], "error": "steplens failed; see the notebook's log"}
        try:
            route = _ROUTES[request["route"]]
            arguments = parse_arguments(parameters_of(route, "route"), request["parameters"])
            answer = to_json(route(self._timeline, **arguments)).decode()
            reply = {"id": request["id"], "answer": answer}
        except SteplensError as error:
            reply["error"] = valid_utf8(str(error))
        finally:
            # Even after a bug, or the timeline would wait for ever.
            self.send(reply)


def _place_of_steps(dataset: Dataset, numbers: NumberSet) -> str:
    """The span of these steps in the first capture that has any, as `rank:capture:start:length`."""
    for part in dataset.parts:
        steps = part.load().steps
        if len(own := steps.filter(in_steps(steps.step, numbers))):
            start_ns = own.start_ns.min()
            return f"{part.rank}:{part.capture}:{start_ns}:{own.end_ns.max() - start_ns}"
    return ""
