"""What is wanted, and where each volume may be: metadata, DNS and CloudAPI, within a budget."""
