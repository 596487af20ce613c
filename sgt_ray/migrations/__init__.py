"""What earlier releases stored, brought up to today's formats as it is opened."""
