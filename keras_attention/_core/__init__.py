"""Pure functions on tensors: masks, weights, positions and the tiled kernel."""
