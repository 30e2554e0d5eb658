"""Plot attention weights. The pages need no extra package; the plots need the `plot` extra."""

from keras_attention._plotting.heatmaps import plot_alignment, plot_heads
from keras_attention._plotting.highlight import highlight
from keras_attention._plotting.overlay import plot_overlay
from keras_attention._plotting.page import Page, view

__all__ = ["Page", "highlight", "plot_alignment", "plot_heads", "plot_overlay", "view"]
