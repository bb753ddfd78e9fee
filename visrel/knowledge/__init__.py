"""Statistical priors from annotations, and embedding vectors for class names."""
