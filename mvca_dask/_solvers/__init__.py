"""How to iterate, whatever the method: samples, restarts, stopping and resuming."""
