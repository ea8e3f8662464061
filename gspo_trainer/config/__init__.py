"""The settings of a run: their schema and their validation. Imports no torch."""
