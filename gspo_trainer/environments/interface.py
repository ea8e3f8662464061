"""What a user subclasses to write a game or a dialogue. It imports nothing, because every reward worker loads it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Turn:
    """An environment's answer to one reply of the model."""

    # The model gets it as the user's next message, unless the episode is over: text, an image, or a list of both.
    text: Any = ""
    reward: Any = 0.0  # a number, or a mapping of "score" and metrics of its own. Each is added up over the episode
    done: bool = False


class Environment(ABC):
    """A game or a dialogue that talks with the model in turns. Each episode gets an instance of its own.

    Any of the methods may be async.
    """

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        """Start the episode. It asks by name for the row's columns, or for its group's `seed`.

        Text or images that it returns join the prompt.
        """
        return None

    @abstractmethod
    def step(self, reply: str) -> Turn:
        """Answer the model's reply."""

    def close(self) -> None:  # noqa: B027
        """Clean up, after any reward that asks for the instance. It is called when the episode or the run fails too."""
