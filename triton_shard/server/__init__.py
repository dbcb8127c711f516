"""Starts Triton under mpirun, watches it and stops it."""
