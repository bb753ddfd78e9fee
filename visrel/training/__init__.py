"""The training loop, with its callbacks, optimizers and device strategies."""
