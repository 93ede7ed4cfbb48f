"""Files become documents, then tokens and sentences, then batches."""
