"""The GPU targets: one list of passes, and a table with a few rules for each vendor."""
