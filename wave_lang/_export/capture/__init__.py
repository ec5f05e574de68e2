"""From a model, or a `.pt2` file, to a graph of PyTorch's operators."""
