"""Many ranks: launching them, their mesh, and all that passes between them. The only user of torch.distributed."""
