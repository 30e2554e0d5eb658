"""`Generator` beside the engines that a user might pick instead, on pretrained models."""
