"""What the commands of `cubepy.cli` do."""
