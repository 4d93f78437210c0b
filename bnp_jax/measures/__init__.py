"""Top-level measures: updates of the shared weights given the table counts."""
