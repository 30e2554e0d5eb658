"""The experiments' measures and figures."""
