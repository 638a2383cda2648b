"""What turns a schedule into running code: one `Backend` for each kind of target."""
