"""What the user describes: cells, flavours, mirrors and run settings."""
