"""The tap, through which inspection and generation see the calls that a model makes."""
