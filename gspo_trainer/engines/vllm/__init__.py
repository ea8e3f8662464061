"""vLLM as the engine, inside the trainer's ranks."""
