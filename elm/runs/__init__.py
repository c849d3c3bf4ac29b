"""What elm writes: the record of what each folder is and where it came from, and the one way to write it."""
