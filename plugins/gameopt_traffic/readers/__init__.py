"""Road networks from files: TNTP, and tables of links and demand."""
