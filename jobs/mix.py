"""`sgt mix` for `ray job submit`. It takes the same arguments, and ends with the same status."""

import sys

from sgt_ray.cli import main

main(["mix", *sys.argv[1:]])
