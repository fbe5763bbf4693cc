"""The logs of streams on the simulated disk, through power cuts, full disks and damage.

Run many seeds with `make simulate-streams`.
"""
