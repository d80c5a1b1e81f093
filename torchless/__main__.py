"""`python -m torchless` is the `torchless` command."""

import sys

from torchless.cli import main

sys.exit(main())
