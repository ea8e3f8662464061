"""From scored groups to new weights: advantages, batching, the learner and the optimizer."""
