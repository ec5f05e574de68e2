"""Models of `transformers`, exported behind its own interface."""
