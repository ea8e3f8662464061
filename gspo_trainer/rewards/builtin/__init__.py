"""The built-in rewards. `config/rewards.py` gives each its name."""
