"""From files and tables to examples, their labels and their splits."""
