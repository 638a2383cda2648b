"""What all rules share, and the rules that suit every target."""
