"""Batch LLM generation on NVIDIA Triton.

Triton's ranks import this package too, so it imports nothing.
"""
