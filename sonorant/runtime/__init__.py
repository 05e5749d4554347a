"""Running and keeping work: threads, devices, progress, checkpoints and files."""
