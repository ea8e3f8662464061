"""An environment of verifiers 0.4 as an agent, whose taskset is the data."""

import copy
import os
import secrets
from statistics import fmean
from typing import Any

from gspo_trainer.environments.threads import HeldOpen
from gspo_trainer.errors import UserError
from gspo_trainer.user_code import import_extra

MOST_ENDLESS_TASKS = 10_000


class Verifiers:
    """Its arguments are verifiers' own settings of an environment, such as `taskset` and `agent`."""

    def __init__(self, **settings: Any) -> None:
        self._v1 = import_extra("verifiers.v1", "verifiers")
        config = self._v1.resolve_env_config(copy.deepcopy(settings))
        for role in (name for name, value in config if isinstance(value, self._v1.AgentConfig)):
            if "runtime" not in settings.get(role, {}):
                raise UserError(
                    f"Set env_args.{role}.runtime.type, because verifiers' default sends episodes to its cloud. "
                    "Use docker, or subprocess if neither the harness nor the task runs the model's code."
                )
        self._env = self._v1.load_environment(config)
        taskset = self._env.taskset
        tasks = taskset if taskset.bounded else taskset.take(MOST_ENDLESS_TASKS)
        self._by_key = {task.with_data(idx=None).key: task for task in tasks}  # so a task's copies are one row

    def rows(self) -> list[dict[str, Any]]:
        return [{"prompt": task.data.prompt_text, "task_key": key} for key, task in self._by_key.items()]

    async def start(self) -> None:
        self._serving = HeldOpen(self._env.serving())
        await self._serving.value()

    async def stop(self) -> None:
        await self._serving.close()

    async def __call__(self, base_url: str, api_key: str, task_key: str) -> dict[str, float]:
        env = copy.copy(self._env)
        env._interception = None  # the shared one would keep a client for every episode's key, to the run's end
        variable = f"GSPO_EPISODE_KEY_{secrets.token_hex(8)}"  # verifiers takes a key in no other way
        os.environ[variable] = api_key
        try:
            client = self._v1.EvalClientConfig(base_url=base_url, api_key_var=variable)
            episode = await env.run_episode(self._by_key[task_key], self._v1.ModelContext("policy", client))
        finally:
            del os.environ[variable]
        if not episode.ok:
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            raise RuntimeError("; ".join(error.traceback or f"{error.type}: {error.message}" for error in errors))
        traces = [trace for trace in episode.traces if trace.agent.trainable]
        metrics = {name: value for trace in traces for name, value in trace.metrics.items() if value is not None}
        return metrics | {"score": fmean(trace.reward for trace in traces)}
