"""The history of a dataset's manifest: its database, the merge of external edits, and undo."""
