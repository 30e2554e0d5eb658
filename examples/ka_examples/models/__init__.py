"""The examples' models, in the functional API."""
