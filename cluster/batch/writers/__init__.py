"""What the output holds for each row, and how its files are written."""
