"""The parts of `layers/watch.py`. Each follows one property of the tensors of a watched step."""
