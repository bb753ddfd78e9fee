"""The options, image loading, validation and writing of `data.prepare`."""
