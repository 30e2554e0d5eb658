"""From a model on Keras's attention layers to one on ours."""
