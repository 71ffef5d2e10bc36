"""The parts of `exlkit batch`."""
