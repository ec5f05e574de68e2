"""From a Python function and its constraints to a checked tile graph. Private."""
