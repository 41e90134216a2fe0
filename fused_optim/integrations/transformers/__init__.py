"""For Hugging Face transformers, which need not be installed to import this package."""

from fused_optim.integrations.transformers._attach import attach

__all__ = ["attach"]
