"""One file for each feature. `feature.py`, beside this folder, has their interface."""
