"""From a tile graph to the code of each target."""
