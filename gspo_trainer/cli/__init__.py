"""The commands. The only importer of Hydra, and no importer of torch: mistakes are reported at once."""
