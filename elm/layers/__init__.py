"""The parts that all families share. No family's name appears here."""
