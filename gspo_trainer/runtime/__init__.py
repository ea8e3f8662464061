"""The machine under one rank: signals, memory, threads, and each device's tuning."""
