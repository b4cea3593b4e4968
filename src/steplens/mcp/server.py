"""Serves the tools over standard input and output. Here an expected failure becomes a result."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import anyio
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from steplens.core.errors import SteplensError
from steplens.mcp.answers import NOTICE, failure
from steplens.mcp.folders import Folders
from steplens.mcp.tools import TOOLS, Toolbox
from steplens.readers.rules import TraceRules
from steplens.views.serialization import to_json

_INSTRUCTIONS = f"""\
steplens says where the time of a training or serving job goes, from its profiler traces. Call \
`runs`, then `summary`, then `diagnose` for causes and fixes, or `ranks` for a slow rank.
An answer starts with its `finding` and `notes`; a warning there changes how far to trust it. \
Fields end in their unit, as in `_ns`, and null means unknown. For the rest of a list, repeat the \
call with the `field` and `offset` that `more` gives. Where a text names a command or a --flag, \
use the tool or argument of that name, if there is one.
{NOTICE}"""
_READ_ONLY = types.ToolAnnotations(read_only_hint=True, open_world_hint=False)
# Agents call tools in parallel, and each call may hold a whole capture in memory.
_MAX_PARALLEL_CALLS = 2


def create_server(toolbox: Toolbox, version: str) -> Server[Any]:
    limiter = anyio.CapacityLimiter(_MAX_PARALLEL_CALLS)
    tools = [
        types.Tool(
            name=name,
            description=tool.operation.help,
            input_schema=tool.schema,
            annotations=_READ_ONLY,
        )
        for name, tool in TOOLS.items()
    ]

    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=tools)

    async def call_tool(_: object, call: types.CallToolRequestParams) -> types.CallToolResult:
        is_error = False
        try:
            answer = await anyio.to_thread.run_sync(
                toolbox.call,
                call.name,
                call.arguments or {},
                abandon_on_cancel=True,
                limiter=limiter,
            )
        except SteplensError as error:
            answer = failure(error)
            is_error = True
        text = types.TextContent(type="text", text=to_json(answer).decode())
        return types.CallToolResult(content=[text], structured_content=answer, is_error=is_error)

    server: Server[Any] = Server(
        "steplens",
        version=version,
        instructions=_INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
    # By default the SDK hands each call to OpenTelemetry, which an environment may export.
    server.middleware.clear()
    return server


def serve(paths: Sequence[Path], rules: Path | None, step_marker: str | None, version: str) -> None:
    """Serves until the client closes standard input."""
    # A mistake in these should stop the server now, and not fail each call.
    TraceRules.load(rules, step_marker)
    toolbox = Toolbox(Folders(paths), rules, step_marker)

    async def run() -> None:
        server = create_server(toolbox, version)
        async with stdio_server() as (requests, replies):
            await server.run(requests, replies, server.create_initialization_options())

    anyio.run(run)
