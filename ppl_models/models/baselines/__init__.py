"""The HT-HVAE paper's baselines: the plain decoder, Optimus, hVAE and ARAE."""
