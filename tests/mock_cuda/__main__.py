import runpy
import sys

import mock_cuda

mock_cuda.install()
del sys.argv[0]
(runpy.run_path if sys.argv[0].endswith(".py") else runpy.run_module)(sys.argv[0], run_name="__main__")
