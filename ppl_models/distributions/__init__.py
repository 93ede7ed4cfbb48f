"""The distributions at the models' sites."""
