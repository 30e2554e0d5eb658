"""Static pictures of weights, and a page to explore them in."""
