"""Optional integrations. Importing one without its framework says what to install."""
