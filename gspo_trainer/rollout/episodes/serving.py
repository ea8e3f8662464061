"""An episode that the user's agent leads: the model answers its calls until it returns."""

from dataclasses import dataclass
from typing import Any

from gspo_trainer.errors import EpisodeFailed, UserError, summary
from gspo_trainer.rollout.episodes.conversation import Conversation
from gspo_trainer.tasks.data.chat_template import ChatTemplate
from gspo_trainer.tasks.data.columns import BadRow
from gspo_trainer.tasks.data.tools import function_name
from gspo_trainer.tasks.environments.agent import Agent
from gspo_trainer.tasks.environments.chat_api import Body, Reply, read_options, read_request
from gspo_trainer.tasks.environments.endpoint import Call, Line
from gspo_trainer.tasks.environments.threads import Outcome
from gspo_trainer.tasks.rewards.loading import Unscored
from gspo_trainer.tasks.rewards.numbers import plain_result
from gspo_trainer.types import Episode, Messages, Play, Prompt, ToolUse, waited

MAX_FRUITLESS_CALLS = 100
STILL_CALLING = Unscored(f"it was stopped after {MAX_FRUITLESS_CALLS} calls that were refused or past a limit")
# Past a limit an agent gets this, so that it can end in its own way and still return a reward.
NOTHING = Reply({"role": "assistant", "content": ""}, is_cut_off=True)


@dataclass(frozen=True)
class AgentServer:
    """Turns an agent's calls into turns of a conversation."""

    agent: Agent
    template: ChatTemplate
    seconds: float  # that the agent may take between two calls

    def serve(self, prompt: Prompt, messages: Messages, conversation: Conversation) -> Play[Episode]:
        """Run the agent on one episode."""
        answers: list[Reply | str] = []
        pay: Any = STILL_CALLING
        with self.agent.running(prompt, messages) as (line, returned):
            while len(answers) < conversation.turns + MAX_FRUITLESS_CALLS:
                call = yield from self._next_call(line)
                if call is None:
                    cuts = [answer.is_cut_off for answer in answers if isinstance(answer, Reply)]
                    pay = self._pay(returned.result(), is_past_a_limit=NOTHING in answers or any(cuts[-1:]))
                    break
                answers.append((yield from self._answer(call.body, conversation)))
                call.answer.set_result(answers[-1])
        if not conversation.turns:
            refusal = f" Its call was refused: {answers[0]}" if answers else ""
            raise EpisodeFailed(f"{self.agent.title} got no reply from the model at base_url.{refusal}")
        return conversation.finish(pay)

    def _next_call(self, line: Line) -> Play[Call | None]:
        try:
            return (yield from waited(line.next_call(self.seconds)))
        except TimeoutError:
            raise EpisodeFailed(
                f"{self.agent.title} neither called the model nor returned "
                f"within rollout.environment_timeout={self.seconds:g} seconds."
            ) from None

    def _answer(self, request: Body, conversation: Conversation) -> Play[Reply | str]:
        """The reply to a request, or the reason to refuse it."""
        try:
            messages, tools = read_request(request, self.template)
            options = read_options(request)
            if tools:
                conversation.parser.require_tool_calls()
            if not conversation.may_go_on():
                return NOTHING
            reply = yield from conversation.reply(messages, tools, options)
        except BadRow as error:
            return str(error)
        except UserError as error:
            raise EpisodeFailed(str(error)) from None
        if reply is None:
            return NOTHING
        offered = list(map(function_name, tools or []))
        for call in reply.message.get("tool_calls", []):
            name = call["function"]["name"]
            conversation.tool_uses.append(ToolUse(name if name in offered else None))
        return reply

    def _pay(self, outcome: Outcome, is_past_a_limit: bool) -> Any:
        """Some clients raise on a reply that is empty or cut off. That would stop nearly every run."""
        if outcome.error is not None and is_past_a_limit:
            return Unscored(f"past a limit it got a cut-off or empty reply, and raised {summary(outcome.error)}")
        return plain_result(outcome.required(self.agent.title))
