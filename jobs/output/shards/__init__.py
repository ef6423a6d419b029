"""What lets several independent runs fill one output."""
