import sys

from k3jax.cli.main import main

sys.exit(main())
