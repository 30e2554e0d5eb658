"""The mathematics: attention, its scores and modifiers, positions, and the kernels."""
