"""Files become a Corpus or Vectors."""
