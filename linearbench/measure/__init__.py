"""What to measure, and the instruments: clock, memory meter, environment."""
