"""The admin network's side: brings guests' metadata in line with VOLAPI."""
