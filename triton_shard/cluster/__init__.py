"""A job as a Slurm array of ordinary workers."""
