"""The HTTP routes that VisualDL's front end calls, which the command line hands to the server."""

import gzip

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from steplens.compat.visualdl.api import Catalog
from steplens.ingest.library import Library


def visualdl_routes(library: Library) -> list[Route]:
    api = Catalog({str(library.root): library})

    def profiler(request: Request) -> Response:
        reply = api.call(request.path_params.get("route", "component_tabs"), request.query_params)
        if not reply.is_gzipped:
            return Response(reply.body, media_type="application/json")
        packed = gzip.compress(reply.body, compresslevel=1)
        return Response(packed, media_type="application/json", headers={"content-encoding": "gzip"})

    # Its front end asks which other kinds of log there are.
    no_others = {"status": 0, "msg": "", "data": []}
    return [
        Route("/app/api/profiler/{route:path}", profiler, methods=["GET", "POST"]),
        Route("/app/api/component_tabs", profiler),
        Route("/app/api/components", lambda _: JSONResponse(no_others)),
    ]
