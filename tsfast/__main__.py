import sys

from tsfast.cli import main

sys.exit(main())
