"""`python -m fused_optim` runs the self-check."""

import sys

from fused_optim._diagnostics.self_check import main

sys.exit(main())
