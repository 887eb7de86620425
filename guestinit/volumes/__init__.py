"""The half that acts on the plan: probing servers, carrying out actions, and what it remembers."""
