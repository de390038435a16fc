"""The site file, and starting or finding a site on Ray."""
