"""From files, folders and datasets to tables of rows, with every value as it was written."""
