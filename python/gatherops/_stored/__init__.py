"""What is here only so that files from earlier releases open."""
