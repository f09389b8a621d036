import sys

from mx_rec.cli.main import main

sys.exit(main())
