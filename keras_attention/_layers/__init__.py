"""One file for each public layer."""
