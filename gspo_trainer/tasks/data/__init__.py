"""From files and datasets to tokenized prompts."""
