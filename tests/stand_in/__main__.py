"""Builds the stand-in, and runs Python on it with the arguments given."""

import os
import sys

from tests.stand_in.build import environment, why_unavailable

if reason := why_unavailable():
    sys.exit(f"The stand-in GPU {reason}.")
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | environment())
