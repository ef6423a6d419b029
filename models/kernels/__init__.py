"""Linear layers and attention, each behind one interface and chosen by the hardware."""
