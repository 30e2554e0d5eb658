"""Ways to compute attention without its whole matrix. They know no score or modifier by name."""
