"""From prompts to scored groups: which prompts a step draws, sampling them on all ranks, and evaluation."""
