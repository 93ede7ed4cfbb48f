"""What models of text share: batches, encoders, decoders, the likelihood and generation."""
