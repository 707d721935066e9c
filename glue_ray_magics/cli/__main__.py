"""`python -m glue_ray_magics.cli`, the same as `glue-ray`."""

from glue_ray_magics.cli.commands import main

raise SystemExit(main())
