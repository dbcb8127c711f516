"""What runs inside Triton. No other package imports torch, transformers or OpenVINO."""
