"""What to learn: the data that prompts come from, and the rewards that score responses."""
