"""The machine under a run: ranks, launching, signals, memory, and each device's tuning."""
