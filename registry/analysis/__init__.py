"""What a schedule will cost, without running it."""
