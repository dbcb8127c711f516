"""What `import triton_shard` gives."""
