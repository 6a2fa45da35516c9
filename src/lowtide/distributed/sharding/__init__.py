"""Takes over models under FSDP2's `fully_shard`, whose gathers and reductions a step then plans."""
