"""Loading and running rewards. `builtin/` has the ones that come with the trainer."""
