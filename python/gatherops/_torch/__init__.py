"""How our operators become torch ops."""
