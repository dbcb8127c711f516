"""`python -m triton_shard.run`, the same command as `triton-shard run`."""

from triton_shard.cli import run

if __name__ == "__main__":
    run(prog_name="python -m triton_shard.run")
