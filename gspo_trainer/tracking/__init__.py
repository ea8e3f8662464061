"""Where a run reports to: the console, the run folder, wandb and TensorBoard."""
