import sys

from exlkit.cli.main import main

sys.exit(main())
