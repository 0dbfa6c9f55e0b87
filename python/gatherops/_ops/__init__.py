"""A module or a folder for each operator: its function, fake, gradient and FLOPs."""
