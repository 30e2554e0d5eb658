"""Speed and memory, measured beside Keras and PyTorch. Run with `make bench`."""
