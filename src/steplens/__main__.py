import sys

from steplens.cli.main import main

sys.exit(main())
