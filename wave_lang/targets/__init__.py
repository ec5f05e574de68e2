"""One package for each way of running a tile graph. Private."""
