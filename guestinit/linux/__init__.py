"""What the Linux kernel shows and lets us change."""
