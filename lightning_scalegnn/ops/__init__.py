"""The sparse product and attention on the 3D grid, on plain tensors."""
