"""All that guestinit keeps in the firewall and the routing tables. Only `owner` writes it."""
