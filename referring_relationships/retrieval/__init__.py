"""The implementation of `search`: an index of images, and the ranking of its entries."""
