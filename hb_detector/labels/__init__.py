"""Label file formats. `reading` detects the format and calls its reader."""
