"""OWL-ViT, a detector for any class names, and the adapter that rescores its boxes."""
