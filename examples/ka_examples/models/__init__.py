"""The examples' models, in the functional API, and how each decodes step by step."""
