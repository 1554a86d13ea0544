"""How PyTorch sees a call: as operators, in autograd, under Inductor and on DTensors."""
