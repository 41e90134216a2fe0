"""For Hugging Face transformers, which need not be installed to import this package."""
