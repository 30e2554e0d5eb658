"""All that names TensorFlow, JAX or PyTorch, Keras's private names, and work-arounds for them."""
