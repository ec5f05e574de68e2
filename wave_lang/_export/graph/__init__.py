"""Reading and editing graphs of PyTorch's operators, for the stages that rewrite them."""
