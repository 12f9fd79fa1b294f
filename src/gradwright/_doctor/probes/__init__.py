"""What is put into torch to see a run. Each probe takes itself out again."""
