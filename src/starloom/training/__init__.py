"""What every kind of training shares: the order of samples, the loop, communication, checkpoints."""
