"""The work on gradients alone: their norm, skipped steps, zeroing, and spent gradients."""
