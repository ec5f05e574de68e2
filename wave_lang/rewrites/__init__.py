"""From a model's FX graph to one that calls library operators. Private."""
