"""What makes a loaded model follow its user as the original would, or raise."""
