"""The training loop, with its settings, its checkpoints and the devices that it runs on."""
