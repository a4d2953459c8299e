"""From maps to points and statuses, for frames, sweeps, users' files and a live stream."""
