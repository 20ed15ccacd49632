"""What a manager tells about itself: health, probes, metrics, explanations and logs."""
