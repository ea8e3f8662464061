"""Loads what `tools`, `environment` and `agent` name, and tells the rewards and the data what follows from it."""

from collections.abc import Collection, Sequence

from gspo_trainer.config.schema import PYTHON_TOOL, RolloutConfig
from gspo_trainer.data.columns import Row, Tools, find_column
from gspo_trainer.data.rows import RowUse
from gspo_trainer.environments.agent import Agent
from gspo_trainer.environments.instances import CHOOSING_COLUMN, Environments
from gspo_trainer.environments.threads import BackgroundLoop
from gspo_trainer.environments.tools import schemas_of
from gspo_trainer.sandbox.running import sandbox
from gspo_trainer.user_code import file_digest, find_callable


class Task:
    """The user's code that takes part in episodes. Without any, an episode is one response."""

    def __init__(self, tools: Sequence[str], environment: str | None, agent: str | None, limits: RolloutConfig) -> None:
        self.limits = limits
        self.loop = BackgroundLoop()
        self.tools = [find_callable(name, "tools") for name in tools]
        self._schemas = schemas_of(self.tools)
        if PYTHON_TOOL in tools:
            sandbox()  # so that a machine that cannot confine is refused now
        self.environments = None
        if environment:
            self.environments = Environments(environment, self.tools, self.loop, limits.environment_timeout)
        self._factories = list(self.environments.factories.values()) if self.environments else []
        self.agent = Agent(agent, self.loop) if agent else None
        self._names = [name for name in (*tools, environment, agent) if name]

        self.has_turns = bool(self._names)  # an episode can be more than one response
        self.gives_reward = self.agent is not None or any(factory.gives_reward for factory in self._factories)
        # Of every tool that some episode offers. An agent's are not known in advance.
        schemas = self._schemas + [schema for factory in self._factories for schema in factory.schemas]
        self.tool_names = list(dict.fromkeys(schema["function"]["name"] for schema in schemas))

    def row_use(self) -> RowUse:
        """How it changes the reading of the data."""
        if self.agent:
            return RowUse(prompt_is_optional=not self.agent.reads_prompt, reads=self._columns_read, has_turns=True)
        if self.environments:
            return RowUse(self.schemas_for, prompt_is_optional=True, reads=self._columns_read, has_turns=True)
        return RowUse(self.schemas_for, has_turns=True) if self.tools else RowUse()

    def schemas_for(self, row: Row) -> Tools:
        """The tools of an episode of this row."""
        if self.environments:
            return self.environments.factory_for(row).schemas
        return self._schemas

    def check_row(self, row: Row) -> None:
        """Raise `BadRow` if the row lacks a column that the environment or the agent needs."""
        if self.environments:
            self.environments.factory_for(row).arguments.check_row(row)
        if self.agent:
            self.agent.arguments.check_row(row)

    def code_digests(self) -> dict[str, str]:
        """A digest of the file of each piece of code, by its name within that file."""
        digests = {name.rpartition(":")[2]: file_digest(name) for name in self._names if name != PYTHON_TOOL}
        return {name: digest for name, digest in digests.items() if digest}

    def close(self) -> None:
        """End the endpoint and all threads."""
        if self.environments:
            self.environments.close()
        if self.agent:
            self.agent.endpoint.close()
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
