"""Puts a model together, and tries each fast path against its plain twin before it is used."""
