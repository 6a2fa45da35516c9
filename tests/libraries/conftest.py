"""These tests need TRL, which `make test-newest` and `make test-oldest` install."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("trl") else ["*.py"]
