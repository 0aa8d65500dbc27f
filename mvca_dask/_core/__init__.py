"""What all layers share: blocks, sources, passes, threads, memory, errors and settings."""
