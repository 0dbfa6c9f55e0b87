"""What `patch` knows about other libraries. Nothing here imports them."""
