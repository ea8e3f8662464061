"""Thin adapters for suites of environments. Each imports its suite only when a run names it."""
