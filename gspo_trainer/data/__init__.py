"""From rows to tokenized prompts. `sources/` reads the rows."""
