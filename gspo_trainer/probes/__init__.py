"""Checks of the fast paths: each is tried against its fallback, on the loaded model."""
