"""The one training loop. It knows only stages."""
