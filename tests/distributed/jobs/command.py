import sys

from lodflow import cli

sys.exit(cli.main())
