"""The CPU target: tile graphs become explicit vector loops."""
