"""Linear attention: `recurrence.py` is its equation, and `chunked.py` gives the same, faster."""
