"""From what users pass to what the core takes: checks, masks, ragged input, extra axes."""
