"""What a run reports: the trackers, which write to the terminal, the logs, the report, wandb and TensorBoard."""
