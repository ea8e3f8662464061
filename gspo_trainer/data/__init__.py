"""From rows to prompts. `sources/` opens a table, `prompts.py` chooses its rows, and `rows.py` tokenizes each."""
