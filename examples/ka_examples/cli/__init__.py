"""What belongs to a command: its flags, its process and its output folder."""
