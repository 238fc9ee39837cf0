"""What the host does around the steps: batches, epochs, metrics and listeners."""
