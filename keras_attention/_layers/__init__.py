"""The layers: weights and configuration around the core."""
