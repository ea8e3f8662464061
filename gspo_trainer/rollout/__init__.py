"""Sampling responses from the old policy."""
