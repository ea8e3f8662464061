"""The model being trained: loading it, and the log-probabilities that it gives to responses."""
