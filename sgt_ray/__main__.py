from sgt_ray.cli import main

main()
