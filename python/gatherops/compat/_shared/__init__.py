"""What several drop-ins share."""
