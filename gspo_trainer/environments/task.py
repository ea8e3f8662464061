"""Loads what `tools`, `environment` and `agent` name, and tells the rewards and the data what follows from it."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from gspo_trainer.config.schema import PYTHON_TOOL, Config
from gspo_trainer.data.columns import BadRow, Row, Tools, find_column, missing_column
from gspo_trainer.data.messages import function_name, read_tools
from gspo_trainer.data.rows import RowUse
from gspo_trainer.environments.agent import Agent
from gspo_trainer.environments.instances import CHOOSING_COLUMN, Arguments, Environments, Factory
from gspo_trainer.environments.mcp import McpServer
from gspo_trainer.environments.threads import BackgroundLoop
from gspo_trainer.environments.tools import Function, Tool, load_tools, schemas_of
from gspo_trainer.errors import Warn
from gspo_trainer.sandbox.running import sandbox
from gspo_trainer.user_code import file_digest, find_callable, is_the_users


class Task:
    """The user's code that takes part in episodes. Without any, an episode is one response."""

    def __init__(self, config: Config, warn: Warn) -> None:
        self.limits = config.rollout
        self.loop = BackgroundLoop()
        self.environments: Environments | None = None
        self.agent: Agent | None = None
        self._tools: list[Function] = []
        self._servers: list[McpServer] = []
        self._dispatcher: tuple[Function, Arguments] | None = None  # which runs the tools that a row defines
        try:
            self._load(config, warn)
        except BaseException:
            self.close()
            raise
        self._factories: list[Factory] = list(self.environments.factories.values()) if self.environments else []
        self._names = [name for name in (*config.tool_names(), config.environment, config.agent) if name]

        self.has_turns = bool(self._names or self._servers)  # an episode can be more than one response
        self.gives_reward = self.agent is not None or any(factory.gives_reward for factory in self._factories)
        # Of every tool that some episode offers. An agent's are not known in advance.
        schemas = self._schemas + [schema for factory in self._factories for schema in factory.schemas]
        self.tool_names = list(dict.fromkeys(schema["function"]["name"] for schema in schemas))
        self.tool_names += ["those of each row"] if self._dispatcher else []

    def _load(self, config: Config, warn: Warn) -> None:
        seconds = self.limits.environment_timeout
        for entry in config.tool_entries():
            if "mcp" in entry:
                self._servers.append(McpServer(entry, self.loop, seconds))
                self._tools += self._servers[-1].tools()
            elif entry.get("schema") == "row":
                function = find_callable(entry["fn"], "tools")
                self._dispatcher = function, Arguments(function, f"the tool '{entry['fn']}'", ["name", "arguments"])
            else:
                self._tools += load_tools(entry)
        self._schemas = schemas_of(self._tools)
        if PYTHON_TOOL in config.tool_names():
            sandbox()  # so that a machine that cannot confine is refused now
        if config.environment:
            self.environments = Environments(config.environment, config.env_args, self._tools, self.loop, seconds, warn)
        if config.agent:
            self.agent = Agent(config.agent, config.env_args, self.loop, seconds)
            self.agent.hook("start")

    def row_use(self) -> RowUse:
        """How it changes the reading of the data."""
        if self.agent:
            return RowUse(prompt_is_optional=not self.agent.reads_prompt, reads=self._columns_read, has_turns=True)
        use = RowUse(self.schemas_for, has_turns=True, runs_own_tools=self._dispatcher is not None)
        if self.environments:
            return replace(use, prompt_is_optional=True, reads=self._columns_read)
        return use if self.has_turns else RowUse()

    def tools_for(self, row: Row) -> list[Function]:
        """The tools of an episode of this row, beside those of its environment."""
        return [*self._tools, *self._row_tools(row)]

    def schemas_for(self, row: Row) -> Tools:
        """What the model is told of all the tools of such an episode."""
        shared = self.environments.factory_for(row).schemas if self.environments else self._schemas
        own = [tool.schema for tool in self._row_tools(row)]
        if own and len({*map(function_name, shared + own)}) < len(shared + own):
            raise BadRow("two of its tools have one name.")
        return shared + own

    def _row_tools(self, row: Row) -> list[Tool]:
        if not self._dispatcher:
            return []
        if (column := find_column("tools", row)) is None:
            raise BadRow(f"its own tools are to run, but there is {missing_column('tools', row)}")
        if (schemas := read_tools(row[column])) is None:
            raise BadRow(f"its tools must be a list of definitions, not {row[column]!r:.80}.")
        return [Tool(schema, partial(self._dispatch, row, function_name(schema))) for schema in schemas]

    def _dispatch(self, row: Row, name: str | None, /, **arguments: Any) -> Any:
        assert self._dispatcher
        function, asked = self._dispatcher
        return function(**asked.of(row, name=name, arguments=arguments))

    def check_row(self, row: Row) -> None:
        """Raise `BadRow` if the row lacks a column that the environment or the agent needs."""
        if self.environments:
            self.environments.factory_for(row).arguments.check_row(row)
        if self.agent:
            self.agent.arguments.check_row(row)
        if self._dispatcher:
            self._dispatcher[1].check_row(row)

    def code_digests(self) -> dict[str, str]:
        """A digest of the file of each piece of code, by its name within that file."""
        digests = {name.rpartition(":")[2]: file_digest(name) for name in self._names if is_the_users(name)}
        return {name: digest for name, digest in digests.items() if digest}

    def close(self) -> None:
        """End the servers, the endpoint and all threads."""
        for server in self._servers:
            server.close()
        if self.environments:
            self.environments.close()
        try:
            if self.agent:
                self.agent.close()
        finally:
            self.loop.close()

    def _columns_read(self, columns: Collection[str]) -> Collection[str]:
        """Those that an episode gets. If it gets nothing, it makes up its own task, and no two rows are the same."""
        blank = dict.fromkeys(columns)
        if self.agent:
            asked = list(self.agent.arguments.of(blank))
        else:
            asked = [name for factory in self._factories for name in factory.arguments.of(blank)]
            asked += [CHOOSING_COLUMN] if asked else []
        if not (asked or (self.agent and self.agent.reads_prompt)):
            return columns
        return [column for name in asked if (column := find_column(name, columns))]
