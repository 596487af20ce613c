"""`sgt curate` for `ray job submit`. It takes the same arguments, and ends with the same status."""

import sys

from sgt_ray.cli import main

main(["curate", *sys.argv[1:]])
