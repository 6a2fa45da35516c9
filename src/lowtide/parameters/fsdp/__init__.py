"""Weights under FSDP2's `fully_shard`, as rows of the table."""
