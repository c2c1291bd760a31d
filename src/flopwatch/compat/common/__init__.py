"""What the drop-ins share. Nothing here is public."""
