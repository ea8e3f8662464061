"""Runs what a model wrote, confined by the kernel. This is the one place where such text is executed. No torch."""
