# What every recipe and file starts from. The keys and their defaults are the schema's: see `gspo-train --help`.
defaults:
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# The run folder holds all that a run writes, so Hydra writes nothing.
hydra:
  output_subdir: null
  run:
    dir: .
  job:
    chdir: false
