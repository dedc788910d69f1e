"""From events to binnings and response matrices."""
