"""Tools that come with their schemas: from the config, a list, a row, or an MCP server."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from projects import wait_for
from talker import TASKS
from torchrun import free_port

import gspo_trainer

SERVER = str(Path(__file__).with_name("mcp_server.py"))
SCHEMA = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"enum": [1, 4]}, "b": {}}}}
SIZES = {"steps": 1, "rollout.max_new_tokens": 80, "rollout.max_turns": 3, "eval.max_prompts": 0}
CODE = f"""
TOOLS = [({SCHEMA}, lambda a, b: a + b)]

def plain(a, b):
    return a + b

def call(name, arguments, bonus):
    return arguments["a"] + arguments["b"] + bonus
"""


def results_with(project, tools, name="run", **more):
    gspo_trainer.run("config.yaml", SIZES, {"tools": tools, "output_dir": name}, rewards=f"{TASKS}:checksum", **more)
    messages = [message for row in project.run(name).samples for message in row["messages"]]
    return {message["content"] for message in messages if message["role"] == "tool"}


@pytest.mark.parametrize(
    "tools", ["mine.py:TOOLS", [{"fn": "mine.py:plain", "schema": SCHEMA}], [(SCHEMA, lambda a, b: a + b)]]
)
def test_a_schema_with_a_function_needs_no_docstring(project, tools):
    Path("mine.py").write_text(CODE)
    assert results_with(project, tools) == {"3", "9"}


def test_a_rows_own_tools_run_through_one_function(project):
    Path("mine.py").write_text(CODE)
    rows = [{"prompt": f"{n}?", "bonus": 100, "tools": json.dumps([SCHEMA] if n % 2 else [])} for n in range(12)]
    assert results_with(project, [{"fn": "mine.py:call", "schema": "row"}], data=rows) == {"103", "109"}
    assert {row["row"] % 2 for row in project.run("run").samples if len(row["messages"]) > 2} == {1}


def test_a_command_is_started_restarted_after_it_dies_and_stopped(project):
    Path("die").touch()
    assert results_with(project, [{"mcp": [sys.executable, SERVER]}]) == {"3", "9"}
    metrics = project.run("run").metrics[-1]
    assert metrics["episodes/retries"] > 0 == metrics["episodes/failed_share"]
    assert not psutil.pid_exists(int(Path("server.pid").read_text()))


def test_a_server_at_a_url_gives_its_tools_and_one_that_is_down_is_named(project):
    port = free_port()
    tools = [{"mcp": f"http://127.0.0.1:{port}/mcp"}]
    with pytest.raises(gspo_trainer.UserError, match="does not list its tools"):
        results_with(project, tools)
    with subprocess.Popen([sys.executable, SERVER, port], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", int(port))) == 0, server)
            assert results_with(project, tools) == {"3", "9"}
        finally:
            server.kill()
