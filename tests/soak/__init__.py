"""Many processes use one store while they and its server are killed: `python -m tests.soak`."""
