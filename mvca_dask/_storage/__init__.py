"""What we write: results, checkpoints, converted matrices and exports."""
