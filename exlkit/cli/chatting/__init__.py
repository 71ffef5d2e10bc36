"""The parts of `exlkit chat`."""
