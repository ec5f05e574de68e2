"""The tile graph: its types, index expressions and operations."""
