import sys

from icitris_learn.cli.main import main

sys.exit(main())
