"""The official client talks to `steplens mcp` in a process of its own."""

import json
import os
import sys

import pytest

from steplens.cli.parser import OPERATIONS, TOOLS

anyio = pytest.importorskip("anyio")
mcp = pytest.importorskip("mcp")
WRITERS = {"baseline", "export", "replay-op", "report", "calibrate", "checkpoint convert"}


def test_from_a_folder_to_the_slow_ranks_cause(logs, cli):
    command = ["-m", "steplens", "mcp", str(logs)]
    server = mcp.StdioServerParameters(command=sys.executable, args=command, env=dict(os.environ))

    async def investigate():
        async with mcp.Client(server) as client:

            async def ask(tool, **arguments):
                reply = await client.call_tool(tool, arguments)
                assert json.loads(reply.content[0].text) == reply.structured_content
                data = reply.structured_content["untrusted_data"]
                assert reply.is_error == ("error" in data)
                return data

            tools = {tool.name: tool for tool in (await client.list_tools()).tools}
            assert all(tool.annotations.read_only_hint for tool in tools.values())
            declared = {name.replace(" ", "_"): each for name, each in (OPERATIONS | TOOLS).items()}
            for name in tools.keys() - {"runs"}:
                assert tools[name].description == declared[name].help
                assert declared[name].name not in WRITERS
            by = tools["kernels"].input_schema["properties"]["by"]
            assert (by["enum"], by["default"]) == (["name", "op"], "name")

            (run,) = (row["name"] for row in (await ask("runs"))["rows"] if row["files"] == 4)
            assert "Typical step" in (await ask("summary", run=run))["finding"][0]
            ranks = await ask("ranks", run=run)
            assert "Rank 2" in ranks["finding"][0]
            (late,) = ranks["stragglers"]
            assert (late["rank"], late["cause"]) == (2, "input")
            assert late["cost_ns"] == pytest.approx(5e6, rel=0.02)
            assert ranks["rows"] == cli("ranks", logs / run, "--json").json["rows"]
            findings = (await ask("diagnose", run=run, rank=late["rank"]))["findings"]
            assert findings[0]["kind"] == "loader_stall"

            assert "leads outside" in (await ask("summary", run=".."))["error"]
            assert "there is no tool" in (await ask("export", run=run))["error"]

    anyio.run(investigate)


def test_a_server_that_cannot_start_says_why(cli, tmp_path, monkeypatch):
    assert "check the path" in cli("mcp", tmp_path / "absent").refusal
    assert "local path" in cli("mcp", "memory://traces").refusal
    assert "rules.toml" in cli("mcp", tmp_path, "--rules", tmp_path / "rules.toml").refusal
    monkeypatch.setitem(sys.modules, "mcp_types", None)
    assert "steplens[mcp]" in cli("mcp", tmp_path).refusal
