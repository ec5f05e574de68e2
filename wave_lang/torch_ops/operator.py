def torch_op(): pass
