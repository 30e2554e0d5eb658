"""The examples' data: made up, or read from files, and batched."""
