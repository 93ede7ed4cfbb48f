"""NoRBERT and seq2seq, which fill masks with a GMVAE layer inside."""
