"""Networks that read a batch of texts for a guide."""
