"""The vocabulary, and the way from a class to what is known of it."""
