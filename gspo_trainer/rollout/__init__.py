"""From prompts to scored groups, in this order: `schedule.py`, `sampler.py`, `episodes.py` and `scoring.py`."""
