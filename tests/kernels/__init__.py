"""The native kernels: their results, bounds, threads and launches."""
