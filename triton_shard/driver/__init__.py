"""Runs a job, or one prompt, against a server."""
