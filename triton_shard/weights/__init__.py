"""From `--model` to a folder on this host."""
