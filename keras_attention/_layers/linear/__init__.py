"""`LinearAttention`, its short convolution, and `ka.ops.linear_attention`."""
