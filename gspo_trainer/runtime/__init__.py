"""The machine under one rank: signals, memory, timing, and each device's tuning."""
