"""Checks a call's arguments, and converts masks, ragged inputs and extra axes for the core."""
