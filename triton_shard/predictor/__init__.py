"""What the Cog predictor needs to stand in for cog-triton."""
