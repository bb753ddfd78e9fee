"""Renders the self-contained HTML page of `evaluate --report`."""
