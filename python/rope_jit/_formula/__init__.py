"""`apply` in PyTorch's own operations, for transforms, tables' gradients and the compiler."""
