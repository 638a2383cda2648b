"""What a schedule is, where it is kept, and which one applies."""
