"""From token ids to token ids: the samplers that `rollout.engine` chooses between."""
