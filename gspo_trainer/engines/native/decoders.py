"""The cache memory of the fast engine, which outlives a rollout when CUDA graphs point into it."""

from gspo_trainer.engines.native.cache import Capacity, SharedCache, token_states
from gspo_trainer.engines.native.decoder import Decoder
from gspo_trainer.engines.native.graphs import GraphRecorder
from gspo_trainer.model.policy import Policy

MOST_DECODERS = 32  # a run needs a few: for training, evaluation and refills, by the length of the longest prompt


class Decoders:
    """One block of cache memory, and a decoder for each way that it has been laid out, with its CUDA graphs."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._states = token_states(policy)
        self._token_values = sum(state.numel() for pair in self._states.values() for state in pair)
        self._memory = next(iter(self._states.values()))[0].new_empty(0)
        self.by_layout: dict[tuple[Capacity, float, int], Decoder] = {}

    @property
    def token_bytes(self) -> int:
        """What one token takes in the cache."""
        return self._token_values * self._memory.element_size()

    def get(self, capacity: Capacity, temperature: float, burst: int) -> Decoder:
        """The decoder for this layout, over an empty cache. It is valid until the next call."""
        values = capacity.tokens * self._token_values
        if values > len(self._memory) or len(self.by_layout) > MOST_DECODERS:
            self._start_afresh(values)
        self._memory[:values].zero_()  # what is masked must still be finite
        layout = capacity, temperature, burst
        if layout not in self.by_layout:
            cache = SharedCache(self._policy, self._states, capacity, self._memory)
            self.by_layout[layout] = Decoder(self._policy, cache, *layout, self._recorder)
        return self.by_layout[layout]

    def _start_afresh(self, values: int) -> None:
        self.by_layout.clear()
        self._recorder = GraphRecorder()
        self._memory = self._memory.new_empty(0)  # freed first, so that the two never exist together
        self._memory = self._memory.new_empty(values)
