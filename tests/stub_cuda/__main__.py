"""`python -m tests.stub_cuda ARGUMENTS` runs `python ARGUMENTS` on the stub driver. STUB_CARD=t4 makes it a T4."""

import os
import sys

from tests.stub_cuda.build import environment, why_not

if reason := why_not():
    sys.exit(f"error: {reason}")
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | environment())
