"""`make device`: does the package work on this machine's accelerator, and how fast?"""
