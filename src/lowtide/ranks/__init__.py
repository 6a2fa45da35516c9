"""The processes of a distributed run: their mesh, their connections, and how they agree."""
