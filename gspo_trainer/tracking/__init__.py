"""Where a run reports to: the console, JSONL files and wandb."""
