"""The job folder: its paths, manifest, journals, event logs and figures."""
