"""Each parameter's state: its description, allocation, checkpoints, average and master bits."""
