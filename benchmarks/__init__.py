"""Our paths, timed beside stated baselines."""
