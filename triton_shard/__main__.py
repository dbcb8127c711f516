from triton_shard.cli import main

main(prog_name="triton-shard")
