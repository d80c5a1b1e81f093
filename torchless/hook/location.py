"""Where the package that is served as `torch` lies."""

import os

FACADE = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "facade")
