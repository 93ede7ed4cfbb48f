"""Networks that give a text's tokens their probabilities."""
