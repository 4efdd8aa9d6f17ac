"""`assert_close` and `check_collection`."""
