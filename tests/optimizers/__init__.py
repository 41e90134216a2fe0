"""The classes as drop-in replacements: their interface, state and checkpoints."""
