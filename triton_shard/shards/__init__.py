"""Finds input files and reads their rows, with one reader for each format."""
