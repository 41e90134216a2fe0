"""The parameters that a kernel cannot take as they are: classify, stage, or fall back to torch."""
